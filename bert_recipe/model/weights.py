"""Weights to start from, and the config and vocabulary that come with them."""

import logging
import os
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from bert_recipe.errors import UserError
from bert_recipe.model import bundle
from bert_recipe.model.config import BertConfig

logger = logging.getLogger(__name__)

CONFIG_NAME = "bert_config.json"


def _prefix(source: str) -> str:
    steps = bundle.saved_steps(source)
    prefix = bundle.prefix_for(source, steps[-1]) if steps else source.removesuffix(".index")
    if not tf.io.gfile.exists(f"{prefix}.index"):
        raise UserError(f"There is no checkpoint at {source}. Give a run's folder or a checkpoint's prefix.")
    return prefix


def find_config(source: str) -> BertConfig | None:
    path = os.path.join(os.path.dirname(_prefix(source)), CONFIG_NAME)
    return BertConfig.from_json_file(path) if tf.io.gfile.exists(path) else None


def find_vocab(source: str) -> str | None:
    path = os.path.join(os.path.dirname(_prefix(source)), "vocab.txt")
    return path if tf.io.gfile.exists(path) else None


def load_weights(source: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """The float32 values that `source` has for the variables in `shapes`. Logs what starts fresh."""
    stored = bundle.Bundle(_prefix(source))
    found = [name for name in shapes if name in stored]
    if not found:
        raise UserError(
            f"{source} matches no variable. It has names such as {min(stored.shapes, default=None)}, "
            f"and the model has names such as {min(shapes)}."
        )
    for name in found:
        if stored.shapes[name] != shapes[name]:
            raise UserError(
                f"{source} has {name} with shape {list(stored.shapes[name])}, but the model needs "
                f"{list(shapes[name])}. Use the config that the checkpoint was trained with."
            )
    fresh = [name for name in shapes if name not in stored]
    logger.info(
        "Loaded %d tensors from %s. Starting fresh: %s.", len(found), source, ", ".join(fresh) or "none"
    )
    return {name: stored[name].astype(np.float32) for name in found}
