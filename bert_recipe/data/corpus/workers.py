"""A pool of processes whose results come back in order, with a bounded number in flight."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Generic, Self, TypeVar

from bert_recipe.errors import UserError

State = TypeVar("State")
Task = TypeVar("Task")
Result = TypeVar("Result")

_TASKS_IN_FLIGHT_PER_WORKER = 3
_worker_state: Any = None


class Workers(Generic[State]):
    """Runs `function(state, task)` for many tasks. Each process gets its own copy of `state`, once."""

    def __init__(self, state: State, count: int) -> None:
        self._state = state
        self._count = count
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def map(self, function: Callable[[State, Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        tasks = iter(tasks)
        first_tasks = list(itertools.islice(tasks, 2))
        tasks = itertools.chain(first_tasks, tasks)
        if self._count == 1 or len(first_tasks) < 2:
            yield from (function(self._state, task) for task in tasks)
            return
        # Not forked: the caller may have threads, such as TensorFlow's or a progress bar's.
        self._pool = self._pool or ProcessPoolExecutor(
            self._count, multiprocessing.get_context("spawn"), _start_worker, (self._state,)
        )
        in_flight: collections.deque[Future[Result]] = collections.deque()
        try:
            for task in tasks:
                with _interrupts_held():
                    in_flight.append(self._pool.submit(_run, function, task))
                if len(in_flight) >= _TASKS_IN_FLIGHT_PER_WORKER * self._count:
                    yield in_flight.popleft().result()
            while in_flight:
                yield in_flight.popleft().result()
        except BrokenProcessPool:
            raise UserError(
                f"One of {self._count} workers died, perhaps for want of memory. Lower --num_workers."
            ) from None


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """A worker started meanwhile inherits this for good, and so leaves Ctrl-C to its parent."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _start_worker(state: Any) -> None:
    global _worker_state
    _worker_state = state
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(function: Callable[[Any, Task], Result], task: Task) -> Result:
    return function(_worker_state, task)
