"""A folder like Google's published ones: `bert_model.ckpt`, `bert_config.json` and `vocab.txt`."""

import dataclasses
import logging
from pathlib import Path

from bert_recipe.model import bundle
from bert_recipe.model.export.companions import write_companions
from bert_recipe.model.head_info import HEAD_SCOPES
from bert_recipe.model.trained import TrainedModel

logger = logging.getLogger(__name__)

_PREFIX = "bert_model.ckpt"
KEY_FILE = f"{_PREFIX}.index"
_ORIGINAL_EPSILON = 1e-12


def write(model: TrainedModel, folder: Path) -> None:
    config = model.config
    if config.hidden_act == "gelu_erf":
        logger.warning("The original has only GELU's tanh form, so this export's outputs differ slightly.")
        config = dataclasses.replace(config, hidden_act="gelu")
    if config.layer_norm_eps != _ORIGINAL_EPSILON:
        logger.warning(
            "The original ignores layer_norm_eps (%g) and uses %g.", config.layer_norm_eps, _ORIGINAL_EPSILON
        )
    write_companions(model, config, folder)
    tagger = f"{HEAD_SCOPES['token_classification']}/"  # The original's has no scope.
    tensors = {name.removeprefix(tagger): variable for name, variable in model.weights.items()}
    bundle.write_bundle(str(folder / _PREFIX), tensors)
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{_PREFIX}"\n')
