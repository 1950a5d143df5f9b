"""Ends this process when it stops making progress. The launcher, or a failed collective, ends the rest."""

import faulthandler
import os
import sys
import threading

_STANDARD_ERROR = 2  # By number, because a progress bar replaces `sys.stderr`.
_progress = threading.Event()
_dismissals: list[threading.Event] = []


def beat() -> None:
    """Reports progress. Cheap, and harmless when no watchdog runs."""
    _progress.set()


def start(limit_seconds: float, rank: int) -> None:
    stop()
    _dismissals.append(threading.Event())
    threading.Thread(
        target=_watch, args=(limit_seconds, rank, _dismissals[-1]), name="watchdog", daemon=True
    ).start()


def stop() -> None:
    """For a process that goes on to other work after training."""
    while _dismissals:
        _dismissals.pop().set()
    faulthandler.cancel_dump_traceback_later()


def _watch(limit_seconds: float, rank: int, dismissed: threading.Event) -> None:
    # Counting naps, not the clock, spares a job that a scheduler suspended and then continued.
    idle_seconds = 0
    while idle_seconds < limit_seconds:
        # This timer needs no interpreter lock, so it also ends a process that is stuck holding it.
        faulthandler.dump_traceback_later(2 * limit_seconds + 60, exit=True, file=_STANDARD_ERROR)
        if dismissed.wait(1):
            return
        idle_seconds = 0 if _progress.is_set() else idle_seconds + 1
        _progress.clear()
    faulthandler.dump_traceback(_STANDARD_ERROR)
    print(
        f"error: rank {rank} made no progress for {limit_seconds:g} s; its threads stand above. "
        "Rerun to resume. If the work is only slow, raise --stall_timeout_secs.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)
