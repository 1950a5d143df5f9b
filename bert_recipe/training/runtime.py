"""Process-wide settings for training. They are made when a run starts, never on import."""

import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterator

from bert_recipe.distributed import launcher, watchdog, world
from bert_recipe.training import heap, stopping
from bert_recipe.training.config import TrainingConfig

logger = logging.getLogger(__name__)


def start(config: TrainingConfig) -> world.World:
    """Joins the job and takes this rank's GPU or share of the cores. Call it before using TensorFlow."""
    stopping.listen_early()
    if config.verbose_logging:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
        logging.getLogger("bert_recipe").setLevel(logging.DEBUG)
    # Importing TensorFlow and tracing a model make millions of objects, and little garbage.
    gc.set_threshold(100_000)
    with _keras_hidden():
        import tensorflow as tf

    tf.get_logger().setLevel(logging.INFO if config.verbose_logging else logging.ERROR)
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        heap.keep_freed_memory()
        # Horovod polls its peers every millisecond, which takes a tenth of a core from the model.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "5")
    ranks = world.join(config.stall_timeout_secs, horovod=config.horovod)
    watchdog.start(config.stall_timeout_secs, ranks.rank)

    if gpus:
        # A scheduler may show each task only its own GPU.
        gpu = gpus[ranks.local_rank % len(gpus)]
        tf.config.set_visible_devices(gpu, "GPU")
        tf.config.experimental.set_memory_growth(gpu, True)  # NCCL allocates outside TensorFlow's pool.
        _warn_of_slow_or_failing_setups(config, ranks, len(gpus))
    elif "TF_NUM_INTRAOP_THREADS" not in os.environ:
        cores = launcher.available_cores()
        with contextlib.suppress(RuntimeError):  # A program that already uses TensorFlow keeps its threads.
            tf.config.threading.set_intra_op_parallelism_threads(max(1, cores // ranks.local_size))
    return ranks


@contextlib.contextmanager
def _keras_hidden() -> Iterator[None]:
    """Keras is a fifth of TensorFlow's import, and only Horovod uses it. Hidden, it loads on first use."""
    if "keras" in sys.modules:
        yield
        return
    sys.modules["keras"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["keras"]


def _warn_of_slow_or_failing_setups(config: TrainingConfig, ranks: world.World, gpus: int) -> None:
    if ranks.size > 1 and not ranks.hvd.nccl_built():
        logger.warning(
            "Horovod has no NCCL, so gradients cross the CPU. Run: bert-recipe install-horovod --gpu"
        )
    if ranks.local_size > gpus and "CUDA_VISIBLE_DEVICES" not in os.environ:
        logger.warning(
            "%d ranks share this host's %d GPUs, which NCCL refuses. Start one rank for each GPU.",
            *(ranks.local_size, gpus),
        )
    if config.precision == "float32" and config.do_train:
        logger.warning("This GPU trains in float32. --use_fp16 or --use_bf16 is usually much faster.")
