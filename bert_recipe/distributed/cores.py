"""Gives each rank cores of its own, so that the ranks' threads do not displace each other."""

import contextlib
import os
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

from bert_recipe.distributed.world import World


@contextlib.contextmanager
def bound(world: World) -> Iterator[None]:
    """Ranks that may use the same cores split them. So what a launcher has bound already stays as it is."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    places = world.gather_json([socket.gethostname(), allowed])
    sharers = [rank for rank, place in enumerate(places) if place == places[world.rank]]
    if not 1 < len(sharers) <= len(allowed):
        yield
        return
    first, end = (len(allowed) * (sharers.index(world.rank) + n) // len(sharers) for n in (0, 1))
    _bind_all_threads(sorted(allowed, key=_place)[first:end])
    try:
        yield
    finally:
        _bind_all_threads(allowed)


def _place(cpu: int) -> list[int]:
    """Sorted by this, a rank gets whole cores of one socket, and the first ranks get the first socket."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    parts = (topology / name for name in ("physical_package_id", "core_id"))
    return [int(part.read_text()) for part in parts if part.exists()]


def _bind_all_threads(cpus: Iterable[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
