"""Requests to stop: a signal, the stop file, or the end of the allowed time."""

import contextlib
import os
import signal
import time
from types import FrameType

STOP_FILE = "STOP"

_signals: list[int] = []
_started = time.monotonic()


class Stopped(Exception):
    """The ranks have agreed to stop. The argument is the reason."""


def _record(number: int, _: FrameType | None) -> None:
    if number == signal.SIGINT and number in _signals:
        raise KeyboardInterrupt
    _signals.append(number)


def listen_early() -> None:
    """Starts the clock and holds a scheduler's warning. Until there is work to save, other signals kill."""
    global _started
    _started = time.monotonic()
    _signals.clear()
    signal.signal(signal.SIGUSR1, _record)


class StopRequests:
    """Within its `with` block, a signal asks this rank to stop. A second Ctrl-C ends it at once."""

    def __init__(self, output_dir: str, max_run_seconds: float | None) -> None:
        self._file = os.path.join(output_dir, STOP_FILE)
        self._max_run_seconds = max_run_seconds

    def __enter__(self) -> None:
        self._handlers = {
            number: signal.signal(number, _record) for number in (signal.SIGTERM, signal.SIGINT)
        }

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def reason(self) -> str | None:
        if _signals:
            return signal.Signals(_signals[0]).name
        if self._max_run_seconds is not None and time.monotonic() - _started >= self._max_run_seconds:
            return "--max_run_seconds"
        return self._file if os.path.exists(self._file) else None

    def clear(self) -> None:
        """Removes the stop file, so that the same command resumes."""
        with contextlib.suppress(OSError):
            os.remove(self._file)
