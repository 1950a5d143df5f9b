"""Times work that a device does behind the host's back, in the same way for us and for the peer."""

import math
import resource
import statistics
import time
from collections.abc import Callable
from typing import Protocol

from benchmarks.gpu.parts import Figures

_WARM_UP_CALLS = 3
_ROUNDS = 3
_ROUND_SECONDS = {"cuda": 0.4, "cpu": 0.02}  # On a CPU the benchmark is only being tried out.


class Contender(Protocol):
    def step(self) -> None:
        """Adds one micro-batch's gradients to the sums."""

    def update(self) -> None:
        """Clips the sums and applies them."""

    def train(self) -> None:
        """A whole update from one micro-batch."""

    def wait(self) -> float:
        """Returns the last loss, once the device has done all that it was given."""


def seconds_per_call(call: Callable[[], object], wait: Callable[[], object], device: str) -> float:
    """The median over a few rounds. The host runs ahead within a round, as it does in training."""

    def mean(calls: int) -> float:
        wait()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - started) / calls

    estimate = min(mean(1) for _ in range(_WARM_UP_CALLS))
    return statistics.median(mean(math.ceil(_ROUND_SECONDS[device] / estimate)) for _ in range(_ROUNDS))


def time_training(contender: Contender, device: str) -> Figures:
    contender.train()
    figures = {"first_loss": contender.wait()}
    for call in (contender.train, contender.step, contender.update):
        figures[f"{call.__name__}_seconds"] = seconds_per_call(call, contender.wait, device)
    if not math.isfinite(loss := contender.wait()):
        raise ArithmeticError(f"The loss became {loss}, so the timings are not those of real training.")
    return figures


def resident_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
