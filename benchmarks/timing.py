"""Times any trainer from outside, by when it prints the line that ends each update."""

import contextlib
import dataclasses
import itertools
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from unittest import mock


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


@contextlib.contextmanager
def limited_to_avx2() -> Iterator[None]:
    """For all processes that start inside it."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        if instruction_set() == "AVX-512":
            library, source = f"{folder}/hide.so", Path(__file__).with_name("hide_avx512.c")
            subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-o", library, source], check=True)
            os.environ["LD_PRELOAD"] = f"{library} {os.environ.get('LD_PRELOAD', '')}"
            # torch.compile calls g++, whose own fault handler would take the trapped CPUID for a crash.
            compiler = Path(folder, "g++")
            compiler.write_text('#!/bin/sh\nunset LD_PRELOAD\nexec g++ "$@"\n')
            compiler.chmod(0o755)
            os.environ.update(CXX=str(compiler), TORCHINDUCTOR_CPP_MARCH="x86-64-v3")
        yield


def instruction_set() -> str:
    """The widest that a process which starts now finds."""
    script = "from numpy._core._multiarray_umath import __cpu_features__ as f; print(*filter(f.get, f))"
    features = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    return "AVX-512" if "AVX512F" in features else "AVX2" if "AVX2" in features else platform.machine()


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
