"""Writes a trained model in the formats that other programs load."""

import logging
import os

import tensorflow as tf

from bert_recipe.errors import UserError
from bert_recipe.model.export import folder, huggingface, saved_model, tf1
from bert_recipe.model.trained import TrainedModel

logger = logging.getLogger(__name__)

# Each has `write(model, folder)`, and a `KEY_FILE` without which no program takes the folder for a model.
_FORMATS = {"huggingface": huggingface, "tf1": tf1, "saved_model": saved_model}


def export(
    checkpoint: str,
    output_dir: str,
    format: str = "huggingface",
    *,
    config_file: str | None = None,
    vocab_file: str | None = None,
    do_lower_case: bool | None = None,
) -> None:
    """Exports anything that `--init_checkpoint` takes. An earlier export in `output_dir` is replaced."""
    if format not in _FORMATS:
        raise UserError(f"The format must be one of {', '.join(_FORMATS)}, not {format!r}.")
    writer = _FORMATS[format]
    with tf.device("CPU:0"):  # The GPUs may be busy with the run that is being exported.
        model = TrainedModel(checkpoint, config_file, vocab_file, do_lower_case)
    if writer is huggingface:
        model.require_tokenizer()
    origin = model.source.folder
    if origin is not None and os.path.realpath(origin) == os.path.realpath(output_dir):
        raise UserError(f"--output_dir={output_dir} is the checkpoint's own folder. Choose another.")
    key_files = [module.KEY_FILE for module in _FORMATS.values()]
    with folder.replacing(output_dir, key_files, {"layout": format}) as staging:
        writer.write(model, staging)
    logger.info("Exported %s to %s in the %s format.", model.source.name, output_dir, format)
