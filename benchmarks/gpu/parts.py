"""Runs each part of the benchmark in a process of its own, so that a failure or a hang costs only that part.

Compiling takes minutes and measuring takes seconds. So all parts prepare at once, and then each measures
while the others wait.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.launching import REPO

Figures = dict[str, Any]  # A part that failed has only "error".
Measure = Callable[[], Figures]

_PREPARING_SHARE = 0.65
_SLOWEST_TURN = 3  # How many times its even share of the time left a part may measure for.


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[object]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


def serve(prepare: Callable[[], Measure]) -> None:
    """A part's side. It prepares, says that it is ready, and measures when it is told to."""
    report, started = Path(os.environ["BENCHMARK_REPORT"]), time.monotonic()
    measure = prepare()
    figures = {"seconds_to_prepare": time.monotonic() - started}
    report.with_suffix(".ready").touch()
    if sys.stdin.readline():  # It is empty if the benchmark has been killed.
        report.with_suffix(".partial").write_text(json.dumps(figures | measure()))
        report.with_suffix(".partial").replace(report)


class _Process:
    def __init__(self, part: Part, logs: Path) -> None:
        self.name = part.name
        self._report, self._log = logs / f"{part.name}.json", logs / f"{part.name}.log"
        self._ready = self._report.with_suffix(".ready")
        for stale in (self._report, self._ready):
            stale.unlink(missing_ok=True)
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                list(map(str, part.command)),
                cwd=REPO,
                env={**os.environ, **part.environment, "BENCHMARK_REPORT": str(self._report.resolve())},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Compilers start workers, which must end with it.
            )

    @property
    def is_preparing(self) -> bool:
        return self._process.poll() is None and not self._ready.exists()

    def measure(self, seconds: float) -> Figures:
        try:
            self._process.communicate(b"go\n", timeout=seconds)
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            error = f"It ended with status {self._process.returncode}: {last_words[:300]}"
        except subprocess.TimeoutExpired:
            error = f"It was still measuring after {seconds:.0f} s."
        self.close()
        return json.loads(self._report.read_text()) if self._report.exists() else {"error": error}

    def close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._ready.unlink(missing_ok=True)


def run_parts(parts: Sequence[Part], logs: Path, seconds: float) -> Iterator[tuple[str, Figures]]:
    """Yields each part's name and figures as soon as they are known, and ends within `seconds`."""
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(contextlib.closing(_Process(part, logs))) for part in parts]
        while time.monotonic() - started < _PREPARING_SHARE * seconds:
            if not any(process.is_preparing for process in processes):
                break
            time.sleep(0.1)
        for late in [process for process in processes if process.is_preparing]:
            late.close()
            processes.remove(late)
            yield late.name, {"error": f"It was still preparing after {time.monotonic() - started:.0f} s."}
        for number, process in enumerate(processes):
            left = max(0, started + seconds - time.monotonic())
            yield process.name, process.measure(left * min(1, _SLOWEST_TURN / (len(processes) - number)))
