import argparse
import json

import matplotlib.figure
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
    assert mean.holds
    assert not worst.holds


def test_each_budget_is_drawn_in_a_row_of_its_own(monkeypatch, tmp_path):
    drawn = []
    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    results = {
        "modern": {"tokens": [1e6, 2e6], "held_out": [5, 4], "cpu_seconds": 200},
        "modern_long": {"tokens": [5e6, 20e6], "held_out": [4, 3], "cpu_seconds": 1600},
    }
    quality.plot(results, tmp_path / "quality.png")
    curves = [[line.get_xdata().tolist() for line in axes.lines] for axes in drawn[0].axes]
    assert curves == [[[1, 2]], [[100, 200]], [[5, 20]], [[400, 1600]]]


@pytest.fixture
def options(tmp_path):
    """Those of a folder in which the trial `adam` has finished."""
    options = argparse.Namespace(text="wiki", vocab_file="vocab.txt", judge="score {}", output_dir=tmp_path)
    result = {"settings": quality.settings(quality.TRIALS["adam"], options), "judged": 4.5}
    (tmp_path / "adam").mkdir()
    (tmp_path / "adam" / "result.json").write_text(json.dumps(result))
    return options


def test_a_trial_with_the_same_settings_is_finished(options):
    assert {name: result["judged"] for name, result in quality.finished(options).items()} == {"adam": 4.5}


@pytest.mark.parametrize("name", ["text", "vocab_file", "judge"])
def test_a_result_of_another_input_is_refused(options, name):
    setattr(options, name, "another")
    with pytest.raises(SystemExit, match=rf"differs in {name}\."):
        quality.finished(options)


def test_a_result_of_a_trial_that_has_since_changed_is_refused(options, monkeypatch):
    monkeypatch.setitem(quality.TRIALS, "adam", quality.with_adam("1"))
    with pytest.raises(SystemExit, match=r"differs in flags\."):
        quality.finished(options)
