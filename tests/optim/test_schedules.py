"""The cosine and the warm-up, stable, decay schedules."""

import pytest

from bert_recipe.optim import CosineSchedule, WarmupStableDecay


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (CosineSchedule(2.0, 100, 10), {0: 0, 5: 1, 10: 2, 40: 1.5, 55: 1, 100: 0, 200: 0}),
        (WarmupStableDecay(2.0, 100, 10, 40), {0: 0, 5: 1, 10: 2, 60: 2, 70: 1, 100: 0, 200: 0}),
        (WarmupStableDecay(2.0, 100, 0, 0), {0: 2, 99: 2}),
    ],
)
def test_rates(schedule, rates):
    assert {step: float(schedule(step)) for step in rates} == pytest.approx(rates, abs=1e-6)
