"""Ends this process when it stops making progress. The launcher, or a failed collective, ends the rest."""

import faulthandler
import os
import sys
import threading
import time

_progress = threading.Event()


def beat() -> None:
    """Reports progress. Cheap, and harmless when no watchdog runs."""
    _progress.set()


def start(limit_seconds: float, rank: int) -> None:
    threading.Thread(target=_watch, args=(limit_seconds, rank), name="watchdog", daemon=True).start()


def _watch(limit_seconds: float, rank: int) -> None:
    # Counting naps, not the clock, spares a job that a scheduler suspended and then continued.
    idle_seconds = 0
    while idle_seconds < limit_seconds:
        # This timer needs no interpreter lock, so it also ends a process that is stuck holding it.
        faulthandler.dump_traceback_later(2 * limit_seconds + 60, exit=True)
        time.sleep(1)
        idle_seconds = 0 if _progress.is_set() else idle_seconds + 1
        _progress.clear()
    faulthandler.dump_traceback()
    print(
        f"error: rank {rank} made no progress for {limit_seconds:g} s; its threads stand above. "
        "Rerun to resume. If the work is only slow, raise --stall_timeout_secs.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)
