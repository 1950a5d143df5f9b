"""Goes from a folder of text to a model that transformers loads. Rerun the same command to go on.

It runs build-vocab, create-pretraining-data, pretrain, report and export, and prints each command first.
Flags after a lone -- go to pretrain.
"""

import dataclasses
import importlib.util
import json
import logging
import math
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from bert_recipe import files
from bert_recipe.cli import corpus_flags, train_defaults
from bert_recipe.cli.flags import Flags
from bert_recipe.cli.main import load_command
from bert_recipe.data.manifest import Manifest, read_manifest
from bert_recipe.distributed import launcher
from bert_recipe.errors import UserError
from bert_recipe.model.config import STANDARD_SIZES, BertConfig

logger = logging.getLogger(__name__)

EXAMPLE = """
bert-recipe train --text=corpus --output_dir=results/mine
bert-recipe train --text=corpus --output_dir=results/mine --num_ranks=2 --use_fp16 \\
    --init_checkpoint=google/bert_uncased_L-2_H-128_A-2 -- --seed=1
"""

_FORMAT_VERSION = 1
_TEXT_FLAGS = ("layout", "document_end", "text_key", "encoding", "language")
# The steps before training are done once, so these flags cannot change afterwards.
_FIXED_FLAGS = (
    "init_checkpoint",
    "vocab_size",
    "max_seq_length",
    "do_lower_case",
    "model_size",
    *_TEXT_FLAGS,
)


def define(flags: Flags) -> None:
    flags.allow_arguments()
    corpus_flags.define(flags, "text")
    flags.group("Run")
    flags.path("output_dir", "Gets records/, run/ with the checkpoints, and model/.", required=True)
    flags.path("init_checkpoint", "A model to go on from, with its vocabulary. Default: start afresh.")
    flags.integer(
        "num_ranks",
        1,
        "Processes on this machine, one for each GPU. Above 1, Horovod starts them.",
        minimum=1,
    )
    flags.boolean("use_fp16", None, "Compute in float16. Default: on if there is a GPU.")
    flags.group("Chosen to suit the text and the machine, unless given")
    flags.choice("model_size", None, tuple(STANDARD_SIZES), "For a fresh model.")
    flags.integer("vocab_size", None, "For a fresh model.", minimum=1)
    flags.integer("max_seq_length", 128, "Tokens in a record.", minimum=8)
    flags.integer("global_batch_size", None, "Examples per update.", minimum=1)
    flags.integer("num_train_steps", None, "Updates in all.", minimum=1)
    flags.real("learning_rate", None, "The peak rate.", minimum=0)


def run(flags: Flags) -> None:
    if launcher.placement():
        raise UserError(
            "bert-recipe train starts its own ranks. Run it without a launcher, with --num_ranks."
        )
    for name in ("model_size", "vocab_size"):
        if flags.init_checkpoint and flags.given(name):
            raise UserError(f"--init_checkpoint brings its own model and vocabulary. Drop --{name}.")
    # These mistakes should not wait for the records.
    if flags.num_ranks > 1 and not importlib.util.find_spec("horovod"):
        raise UserError(f"--num_ranks={flags.num_ranks} needs Horovod. Run: bert-recipe install-horovod")
    load_command("pretrain")[1].parse(flags.arguments)
    folder = Path(flags.output_dir)
    choices = _Choices(folder / "train.json", flags)
    if manifest := read_manifest(folder / "records"):
        logger.info(
            "Keeping the records in %s. For changed text, choose another --output_dir.", manifest.folder
        )
    else:
        manifest = _make_records(flags, folder, choices)

    run_folder = folder / "run"
    steps = _pretrain(flags, folder, manifest, choices)
    if not (run_folder / f"model.ckpt-{steps}.index").exists():
        logger.info(
            "Step %d has not been reached, so nothing is exported. Rerun the same command to go on.", steps
        )
        return
    _call("report", str(run_folder))
    _call("export", f"--checkpoint={run_folder}", "--format=huggingface", f"--output_dir={folder / 'model'}")


class _Choices:
    """What the first call was given and what it chose, so that a rerun on another machine is the same run."""

    def __init__(self, path: Path, flags: Flags) -> None:
        self._path = path
        self._fixed = {name: getattr(flags, name) for name in _FIXED_FLAGS}
        self.training: train_defaults.Training | None = None
        if not path.exists():
            return
        stored = files.read_json(path)
        if not isinstance(stored, dict) or stored.get("format_version") != _FORMAT_VERSION:
            raise UserError(
                f"{path} is not in format {_FORMAT_VERSION}. Upgrade bert-recipe, "
                "or choose another --output_dir."
            )
        for name, value in self._fixed.items():
            if stored["flags"][name] != value:
                raise UserError(
                    f"{path.parent} was started with --{name}={stored['flags'][name]}, not {value}. "
                    "Restore that, or choose another --output_dir."
                )
        self.training = stored["training"] and train_defaults.Training(**stored["training"])

    def save(self) -> None:
        training = self.training and dataclasses.asdict(self.training)
        content = {"format_version": _FORMAT_VERSION, "flags": self._fixed, "training": training}
        files.write_atomically(self._path, json.dumps(content, indent=2) + "\n")


def _make_records(flags: Flags, folder: Path, choices: _Choices) -> Manifest:
    text = [f"--input_file={','.join(flags.text)}"]
    text += [f"--{name}={getattr(flags, name)}" for name in _TEXT_FLAGS if flags.given(name)]
    lower_case = flags.do_lower_case
    if flags.init_checkpoint:
        from bert_recipe.model import weights

        vocab = weights.find_vocab(flags.init_checkpoint)
        if vocab is None:
            raise UserError(f"{flags.init_checkpoint} has no vocabulary. Put its vocab.txt beside it.")
        if (
            not flags.given("do_lower_case")
            and (known := weights.find_lower_case(flags.init_checkpoint)) is not None
        ):
            lower_case = known
    text += [] if lower_case else ["--nodo_lower_case"]
    if not flags.init_checkpoint:
        vocab = str(folder / "vocab.txt")
        size = flags.vocab_size or train_defaults.vocab_size(flags.text)
        _call("build-vocab", *text, f"--vocab_size={size}", f"--output_file={vocab}")
    _call(
        "create-pretraining-data",
        *text,
        f"--vocab_file={vocab}",
        f"--max_seq_length={flags.max_seq_length}",
        f"--max_predictions_per_seq={math.ceil(0.15 * flags.max_seq_length)}",
        "--dupe_factor=2",
        f"--output_dir={folder / 'records'}",
    )
    choices.save()
    manifest = read_manifest(folder / "records")
    assert manifest
    return manifest


def _pretrain(flags: Flags, folder: Path, manifest: Manifest, choices: _Choices) -> int:
    """Returns the step at which the run is complete."""
    given = {
        name: getattr(flags, name)
        for name in ("model_size", "global_batch_size", "num_train_steps", "learning_rate", "use_fp16")
    }
    given = {name: value for name, value in given.items() if value is not None}
    chosen = choices.training or train_defaults.training(
        manifest, flags.num_ranks, bool(flags.init_checkpoint), **given
    )
    choices.training = chosen = dataclasses.replace(chosen, **given)
    choices.save()
    if flags.init_checkpoint:
        model = f"--init_checkpoint={flags.init_checkpoint}"
    else:
        config = BertConfig.standard(chosen.model_size, manifest.vocab_size)
        config = dataclasses.replace(config, max_position_embeddings=max(512, manifest.max_seq_length))
        files.write_atomically(folder / "bert_config.json", config.to_json_string())
        model = f"--bert_config_file={folder / 'bert_config.json'}"
    argv = [
        model,
        f"--input_files_dir={folder / 'records'}",
        "--dynamic_masking",
        *chosen.flags(flags.num_ranks, manifest),
        f"--output_dir={folder / 'run'}",
        *flags.arguments,
    ]
    _call("pretrain", *argv, ranks=flags.num_ranks)
    final = load_command("pretrain")[1]
    final.parse(argv)
    return final.num_train_steps


def _call(*words: str, ranks: int = 1) -> None:
    """Runs an ordinary command, and ends this program with its status if it fails."""
    launch = ["horovodrun", "-np", str(ranks)] if ranks > 1 else []
    print(f"\n$ {shlex.join([*launch, 'bert-recipe', *words])}", flush=True)
    if launch:
        launch[:1] = sys.executable, "-m", "horovod.runner.launch"
    with subprocess.Popen([*launch, sys.executable, "-m", "bert_recipe", *words]) as child:
        # A Ctrl-C reaches the command from the terminal. A second one, from here, would cut its save short.
        handlers = {
            signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: child.terminate()),
        }
        status = child.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if status:
        sys.exit(status if status > 0 else 128 - status)
