import pytest

from benchmarks import quality


def judged(**losses):
    return {name: {"judged": loss} for name, loss in losses.items()}


def test_an_ablation_is_weighed_against_the_gain_at_its_own_budget():
    results = judged(modern=4, classic=6, adam=4.5, modern_long=3, classic_long=5.5, adam_long=2.75)
    assert quality.shares_of_gain(results) == pytest.approx({"adam": 0.25, "adam_long": -0.1})


def test_there_is_no_share_without_the_baseline_of_that_budget():
    assert quality.shares_of_gain(judged(modern=4, classic=6, modern_long=3, adam_long=3.2)) == {}


def test_one_bad_seed_misses_the_target_though_the_mean_meets_it():
    mean, worst = quality.verdicts(judged(modern=3.9, modern_seed_1=4.0, modern_seed_2=4.25))
    assert mean.holds and not worst.holds
