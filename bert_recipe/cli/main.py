"""The `bert-recipe` command: finds the subcommand, parses its flags, and reports a user's mistakes.

A subcommand is a module of this package with a docstring, an `EXAMPLE`, `define(flags)` and `run(flags)`.
It imports TensorFlow inside `run`, so that `--help` and flag errors answer at once.
"""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from bert_recipe import __version__
from bert_recipe.cli import console
from bert_recipe.cli.flags import Flags
from bert_recipe.distributed import watchdog
from bert_recipe.errors import SharedError, UserError, suggestion

COMMANDS = {
    "train": "Go from a folder of text to an exported model.",
    "pretrain": "Pre-train BERT on records (run_pretraining.py).",
    "create-pretraining-data": "Turn text into records (create_pretraining_data.py).",
    "classify": "Fine-tune on GLUE, XNLI or a table of your own (run_classifier.py).",
    "squad": "Fine-tune to answer questions (run_squad.py).",
    "ner": "Fine-tune to tag named entities (run_ner.py).",
    "build-vocab": "Train a WordPiece vocabulary.",
    "inspect": "Describe and verify a set of records.",
    "report": "Draw the curves of one run or several.",
    "export": "Write a model for transformers, for the original's code or for serving.",
    "fill-mask": "Try a model on a sentence with a [MASK].",
    "extract-features": "Write each token's hidden states (extract_features.py).",
    "install-horovod": "Build Horovod for the installed TensorFlow.",
    "doctor": "Check TensorFlow, the GPUs and Horovod.",
}
_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort", "--helpfull"}


def load_command(name: str) -> tuple[ModuleType, Flags]:
    """A subcommand's module, and its flags before parsing."""
    if name not in COMMANDS:
        raise UserError(f"Unknown command {name!r}.{suggestion(name, COMMANDS)} See bert-recipe --help.")
    module = importlib.import_module(f"bert_recipe.cli.{name.replace('-', '_')}")
    flags = Flags()
    module.define(flags)
    return module, flags


def run_command(name: str, argv: Sequence[str]) -> None:
    """Runs one subcommand in this process. A user's mistake raises `UserError`."""
    try:
        _run(name, argv)
    finally:
        watchdog.stop()


def _run(name: str, argv: Sequence[str]) -> None:
    module, flags = load_command(name)
    if _HELP_FLAGS.intersection(argv):
        example = "\n".join(f"  {line}" for line in module.EXAMPLE.strip().splitlines())
        print(f"{module.__doc__.strip()}\n\nExample:\n{example}\n{flags.help()}")  # type: ignore[union-attr]
        print("\n--flagfile=FILE reads flags from a file, one a line.")
        return
    flags.parse(argv)
    if "use_xla" not in flags or flags.use_xla:
        console.avoid_onednn_notice()
    module.run(flags)


def launch(name: str, argv: Sequence[str] | None = None) -> NoReturn:
    """Runs one subcommand as the whole program."""
    console.configure()
    try:
        # Any watchdog stays on, because leaving Horovod can hang as well.
        _run(name, sys.argv[1:] if argv is None else argv)
    except UserError as error:
        console.fail(str(error), shared=isinstance(error, SharedError))
    except KeyboardInterrupt:
        console.fail("Interrupted.", status=130)
    sys.exit(0)


def main() -> None:
    name, *argv = sys.argv[1:] or ["--help"]
    if name == "--version":
        print(f"bert-recipe {__version__}")
    elif name in _HELP_FLAGS:
        print("Usage: bert-recipe COMMAND [--flag=value ...]\n\nCommands:")
        print("\n".join(f"  {command:<25}{summary}" for command, summary in COMMANDS.items()))
        print("\nbert-recipe COMMAND --help shows a command's flags.")
    else:
        launch(name, argv)
