"""Draws the loss, accuracy, learning rate, gradient norm, loss scale and throughput of runs.

Each RUN is an output folder or a DLLogger file, of this recipe or the original, finished or still running.
"""

import logging
import os

from bert_recipe import files
from bert_recipe.cli.flags import Flags
from bert_recipe.errors import UserError
from bert_recipe.training.history import read_history

logger = logging.getLogger(__name__)

EXAMPLE = """
bert-recipe report results/base
bert-recipe report results/fp16 results/float32 --output_file=compared.svg
"""

_FORMATS = ("png", "svg", "pdf")


def define(flags: Flags) -> None:
    flags.allow_arguments()
    flags.group("Output")
    flags.path("output_file", "A .png, .svg or .pdf. Default: report.png in the first run's folder.")


def run(flags: Flags) -> None:
    if not flags.arguments:
        raise UserError("Name at least one run: bert-recipe report RUN...")
    first = flags.arguments[0]
    path = flags.output_file or os.path.join(
        first if os.path.isdir(first) else os.path.dirname(first), "report.png"
    )
    file_format = os.path.splitext(path)[1][1:].lower()
    if file_format not in _FORMATS:
        raise UserError(f"--output_file={path} must end in .png, .svg or .pdf.")
    histories = [read_history(name) for name in flags.arguments]

    from bert_recipe.training.plot import draw

    files.write_atomically(path, draw(histories, file_format))
    logger.info("Wrote %s.", path)
