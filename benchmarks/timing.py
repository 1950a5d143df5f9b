"""Times any trainer from outside, by when it prints the line that ends each update."""

import dataclasses
import itertools
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path


class RunFailed(SystemExit):
    """The message holds the command and the end of its output."""


@dataclasses.dataclass(frozen=True)
class Timing:
    sequences_per_second: float  # The median over the updates after the first.
    first_update_seconds: float  # From the start of the process.
    peak_gigabytes: float  # Resident, in the largest process.

    @classmethod
    def median(cls, timings: Sequence["Timing"]) -> "Timing":
        return cls(*map(statistics.median, zip(*map(dataclasses.astuple, timings), strict=True)))


def time_updates(
    command: Sequence[object],
    marker: str,
    batch_size: int,
    environment: Mapping[str, str] | None = None,
    on_update: Callable[[], None] = lambda: None,
) -> Timing:
    started, ends, output = time.perf_counter(), [], []
    with subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, "TF_XLA_FLAGS": "", **(environment or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            output.append(line)
            if re.search(marker, line):
                ends.append(time.perf_counter())
                if len(ends) > 1:  # There is a speed by now, so it may end the run.
                    on_update()
        _, status, usage = os.wait4(process.pid, 0)
    if status or len(ends) < 2:
        raise RunFailed(f"This failed: {' '.join(map(str, command))}\n{''.join(output[-30:])}")
    seconds = statistics.median(end - start for start, end in itertools.pairwise(ends))
    return Timing(batch_size / seconds, ends[0] - started, usage.ru_maxrss * 1024 / 1e9)


def limit_to_avx2() -> None:
    """For all processes that start later: XLA, oneDNN, MKL, and PyTorch's own and compiled kernels."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2"
    os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2", ATEN_CPU_CAPABILITY="avx2")


def instruction_set() -> str:
    """The widest that a process which starts now may use."""
    features = Path("/proc/cpuinfo").read_text().split()
    if "avx512f" in features and "--xla_cpu_max_isa=AVX2" not in os.environ.get("XLA_FLAGS", ""):
        return "AVX-512"
    return "AVX2" if "avx2" in features else platform.machine()


@dataclasses.dataclass(frozen=True)
class Machine:
    gpus: int
    peak: float  # The best FLOP/s of a large product: bfloat16 on a GPU, and float32 on a CPU.


def probe_machine() -> Machine:
    """In a process of its own, which gives the GPU back."""
    script = """
import time, tensorflow as tf
gpus = len(tf.config.list_physical_devices("GPU"))
size, dtype = (8192, tf.bfloat16) if gpus else (2048, tf.float32)
square, best = tf.cast(tf.random.normal((size, size)), dtype), 0
for product in (tf.matmul, tf.function(tf.matmul, jit_compile=True)):
    for _ in range(8):
        started = time.perf_counter()
        float(product(square, square)[0, 0])
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
print(gpus, best)
"""
    gpus, peak = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True
    ).stdout.split()
    return Machine(int(gpus), float(peak))
