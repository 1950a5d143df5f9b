"""What a command prints: the package's log on standard error, and one line for a failure."""

import logging
import os
import sys
from typing import NoReturn


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # Looked up on each call, because a progress bar replaces the stream while it is showing.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def configure() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logger = logging.getLogger("bert_recipe")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def fail(message: str, status: int = 1) -> NoReturn:
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)
