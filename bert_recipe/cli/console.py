"""What a command prints: the package's log on standard error, and one line for a failure."""

import logging
import os
import sys
import time
from typing import NoReturn

from bert_recipe.distributed import launcher

_SECONDS_FOR_CHIEF_TO_FAIL = 3


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # Looked up on each call, because a progress bar replaces the stream while it is showing.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _rank() -> int:
    placement = launcher.placement()
    return placement.rank if placement else 0


def configure() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logger = logging.getLogger("bert_recipe")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.ERROR if _rank() else logging.INFO)
    logger.propagate = False


def avoid_onednn_notice() -> None:
    """On recent CPUs each process announces oneDNN twice, at any log level. XLA does not use it."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def fail(message: str, status: int = 1, *, shared: bool = False) -> NoReturn:
    """Ends the process. `shared` says that rank 0 is certain to print the same message."""
    if _rank() and not shared:
        # Most mistakes strike every rank. Then rank 0 reports it, and the launcher ends this wait.
        time.sleep(_SECONDS_FOR_CHIEF_TO_FAIL)
        message += f" (On rank {_rank()}.)"
    if not (_rank() and shared):
        print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)
