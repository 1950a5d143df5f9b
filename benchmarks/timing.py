"""Times any trainer from outside, by when it prints the line that ends each update."""

import dataclasses
import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Timing:
    sequences_per_second: float  # The median over the updates after the first.
    first_update_seconds: float  # From the start of the process.
    peak_gigabytes: float  # Resident, in the largest process.

    @classmethod
    def median(cls, timings: Sequence["Timing"]) -> "Timing":
        return cls(*map(statistics.median, zip(*map(dataclasses.astuple, timings), strict=True)))


def time_updates(
    command: Sequence[object], marker: str, batch_size: int, environment: Mapping[str, str] | None = None
) -> Timing:
    started, ends, output = time.perf_counter(), [], []
    with subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, "TF_XLA_FLAGS": "", **(environment or {})},  # No compilation is reused.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            output.append(line)
            if re.search(marker, line):
                ends.append(time.perf_counter())
        _, status, usage = os.wait4(process.pid, 0)
    if status or len(ends) < 2:
        sys.exit(f"{''.join(output[-30:])}\nThis failed: {' '.join(map(str, command))}")
    seconds = statistics.median(end - start for start, end in itertools.pairwise(ends))
    return Timing(batch_size / seconds, ends[0] - started, usage.ru_maxrss * 1024 / 1e9)


def matrix_product_peak() -> float:
    """The best float32 FLOP/s of a large product. In a process of its own, which gives the GPU back."""
    script = """
import time, tensorflow as tf
size = 8192 if tf.config.list_physical_devices("GPU") else 2048
square, best = tf.ones((size, size)), 0
for product in (tf.matmul, tf.function(tf.matmul, jit_compile=True)):
    for _ in range(8):
        started = time.perf_counter()
        float(product(square, square)[0, 0])
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
print(best)
"""
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
