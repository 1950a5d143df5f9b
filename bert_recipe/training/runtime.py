"""Sets the process up for one run, and undoes that afterwards. Importing it changes nothing."""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from bert_recipe.distributed import launcher, watchdog
from bert_recipe.distributed.world import World, horovod_environment, join, lost_contact, raise_first
from bert_recipe.errors import UserError
from bert_recipe.training import heap
from bert_recipe.training.config import TrainConfig
from bert_recipe.training.stop_file import StopFile

# XLA times its fused kernels in each process, so two ranks could pick ones that round differently.
_SAME_KERNELS_ON_ALL_RANKS = "--xla_gpu_experimental_enable_fusion_autotuner=false"


class Stopped(Exception):
    """The ranks have agreed to stop. The argument is the reason."""


class Runtime:
    """This process's place in the job, and its requests to stop: a signal, a file, a callback or time."""

    world: World

    def __init__(self, config: TrainConfig) -> None:
        self._reasons: list[str] = []
        limit = config.checkpoints.max_run_seconds
        self._deadline = None if limit is None else time.monotonic() + limit
        self.watch_for_stop_file(config.folder)

    def watch_for_stop_file(self, folder: str) -> None:
        self._stop_file = StopFile(folder)

    def request_stop(self, reason: str = "a callback") -> None:
        self._reasons.append(reason)

    def vote(self, error: str | None = None, **values: Any) -> dict[str, list[Any]]:
        """Every rank's `values`. Raises on all ranks if any has an `error` or has been asked to stop."""
        ballots = self.world.gather_json({"error": error, "stop": self._reason_to_stop(), **values})
        raise_first([ballot["error"] for ballot in ballots])
        if reason := next(filter(None, (ballot["stop"] for ballot in ballots)), None):
            raise Stopped(reason)
        return {name: [ballot[name] for ballot in ballots] for name in values}

    def remove_stop_file(self, *, only_if_left_over: bool = False) -> None:
        self._stop_file.remove(only_if_left_over=only_if_left_over)

    @contextlib.contextmanager
    def stopping_on(self, *signals: signal.Signals) -> Iterator[None]:
        """Python gives signals to the main thread alone, so in any other this does nothing."""
        with contextlib.ExitStack() as undo:
            for number in signals if threading.current_thread() is threading.main_thread() else ():
                undo.callback(signal.signal, number, signal.signal(number, self._hear) or signal.SIG_DFL)
            yield

    def _hear(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and "SIGINT" in self._reasons:
            raise KeyboardInterrupt
        self.request_stop(signal.Signals(number).name)

    def _reason_to_stop(self) -> str | None:
        if self._reasons:
            return self._reasons[0]
        if self._deadline is not None and time.monotonic() >= self._deadline:
            return "--max_run_seconds"
        return self._stop_file.path if self._stop_file.is_present(self.world.is_chief) else None


@contextlib.contextmanager
def start(config: TrainConfig) -> Iterator[Runtime]:
    """Joins the job and takes this rank's device. TensorFlow and Horovod stay started, for the next run."""
    runtime, placement, limit = Runtime(config), launcher.placement(), config.ranks.stall_timeout_secs
    if config.ranks.allreduce_dtype and not (
        config.ranks.horovod or (placement and config.ranks.horovod is None)
    ):
        raise UserError(
            f"--allreduce_dtype={config.ranks.allreduce_dtype} needs Horovod. It may be float16, float32 or "
            "float64 under horovodrun or with --horovod; otherwise drop it."
        )
    with contextlib.ExitStack() as undo:
        # A scheduler's warning is held until there is work to save. Until then, other signals kill.
        undo.enter_context(runtime.stopping_on(signal.SIGUSR1))
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)  # Importing TensorFlow and tracing make many objects, and little garbage.
        _set_variables(undo, _tensorflow_environment(config, placement))
        with _keras_hidden():
            import tensorflow as tf
        from bert_recipe.training.devices import take_device

        verbose = config.logs.verbose_logging
        levels = (
            {"bert_recipe": logging.DEBUG, "tensorflow": logging.INFO}
            if verbose
            else {"tensorflow": logging.ERROR}
        )
        tf.get_logger()  # It sets its own level when it is first asked for.
        for name, level in levels.items():
            undo.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
            logging.getLogger(name).setLevel(level)
        if not config.precision.use_tf32 and tf.config.experimental.tensor_float_32_execution_enabled():
            undo.callback(tf.config.experimental.enable_tensor_float_32_execution, True)
            tf.config.experimental.enable_tensor_float_32_execution(False)

        defaults = horovod_environment(limit)
        if config.ranks.use_gpu is False or not tf.config.list_physical_devices("GPU"):
            # Before any thread starts: glibc would give it an arena, and share that with later threads.
            undo.enter_context(heap.keeping_freed_memory())
            defaults["HOROVOD_CYCLE_TIME"] = "5"  # Polling every millisecond takes a tenth of a core.
        _set_variables(undo, {name: value for name, value in defaults.items() if name not in os.environ})
        runtime.world = world = join(limit, horovod=config.ranks.horovod)
        undo.enter_context(watchdog.watching(limit, world.rank))
        try:
            # The device comes before the first collective, because that starts TensorFlow.
            with world.failing_together():
                take_device(config, world)
            yield runtime
        except tf.errors.ResourceExhaustedError:
            raise UserError(
                f"Out of memory with --train_batch_size={config.batch.train_batch_size}. Lower it and raise "
                "the accumulation, which gives the same updates, or pass --recompute_activations."
            ) from None
        except tf.errors.OpError as error:
            if not (cause := lost_contact(error.message)):
                raise
            raise UserError(f"Lost contact with another rank ({cause}). Rerun to resume.") from None


def _tensorflow_environment(config: TrainConfig, placement: launcher.Placement | None) -> dict[str, str]:
    """What TensorFlow reads once, as it starts."""
    variables = {"TF_CPP_MIN_LOG_LEVEL": "0"} if config.logs.verbose_logging else {}
    if placement and placement.size > 1:  # The user's own flags come last, and so win.
        variables["XLA_FLAGS"] = f"{_SAME_KERNELS_ON_ALL_RANKS} {os.environ.get('XLA_FLAGS', '')}"
    return variables


def _set_variables(undo: contextlib.ExitStack, variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if name in os.environ:
            undo.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            undo.callback(os.environ.pop, name, None)
        os.environ[name] = value


@contextlib.contextmanager
def _keras_hidden() -> Iterator[None]:
    """Keras is a fifth of TensorFlow's import. Hidden during that import, it loads on first use instead."""
    if "keras" in sys.modules or threading.active_count() > 1:  # Another thread might want it meanwhile.
        yield
        return
    sys.modules["keras"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["keras"]
