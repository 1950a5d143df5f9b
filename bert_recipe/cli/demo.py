"""The run that `pretrain` makes when it is given no model and no data: a small BERT on Python's manual."""

import atexit
import dataclasses
import logging
import os
import shutil
import tempfile
import time

from bert_recipe.cli.flags import Flags
from bert_recipe.data.corpus import sample
from bert_recipe.data.corpus.settings import RecordSettings
from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.model.config import BertConfig
from bert_recipe.training.config import TrainingConfig

logger = logging.getLogger(__name__)

_RESULTS = "results"
_MODEL = BertConfig(
    vocab_size=sample.VOCAB_SIZE,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=256,
    max_position_embeddings=512,
    type_vocab_size=2,
)
_DEFAULTS = {
    "output_dir": _RESULTS,
    "train_batch_size": 16,
    "learning_rate": 1e-2,
    "scale_learning_rate": False,
    "num_train_steps": 300,
    "display_loss_steps": 20,
    "max_batch_shapes": 1,
    "max_eval_steps": 32,
}


def set_defaults(flags: Flags) -> None:
    for name, value in _DEFAULTS.items():
        flags.set_default(name, value)
    flags.set_default("num_warmup_steps", flags.num_train_steps // 10)


def prepare(flags: Flags, config: TrainingConfig, world: World) -> tuple[TrainingConfig, BertConfig, str]:
    """The config with its output folder, the model, and a folder of records."""
    logger.info(
        "This is a demo: a small model learns from Python's language reference. "
        "For a real run, pass --bert_config_file and --input_files_dir."
    )
    if not flags.given("output_dir") and not config.dry_run:
        config = dataclasses.replace(config, output_dir=world.on_chief(_fresh_folder))
    settings = RecordSettings(flags.max_seq_length or 64, flags.max_predictions_per_seq or 10, dupe_factor=4)
    # Each rank makes its own identical copy, because ranks on different hosts share no folder.
    with world.failing_together():
        scratch = tempfile.mkdtemp(prefix="bert-recipe-demo-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        records = sample.make_sample_records(scratch, settings)
    return config, _MODEL, records


def _fresh_folder() -> str:
    try:
        os.makedirs(_RESULTS, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=time.strftime("demo-%Y%m%d-%H%M%S-"), dir=_RESULTS)
    except OSError as error:
        raise UserError(
            f"Cannot write to {os.path.abspath(_RESULTS)}: {error.strerror}. Pass --output_dir."
        ) from None
    os.chmod(folder, 0o755)
    return os.path.relpath(folder)
