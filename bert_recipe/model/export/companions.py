"""The small files that make exported weights usable alone."""

import json
from pathlib import Path
from typing import Any

from bert_recipe.model.config import BertConfig
from bert_recipe.model.head_info import HEAD_NAME
from bert_recipe.model.sources.base import CONFIG_NAME
from bert_recipe.model.trained import TrainedModel
from bert_recipe.model.weights import TOKENIZER_CONFIG_NAME


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def write_companions(model: TrainedModel, config: BertConfig, folder: Path) -> None:
    """The files that a run's folder has beside its checkpoints."""
    (folder / CONFIG_NAME).write_text(config.to_json_string())
    if model.head:
        (folder / HEAD_NAME).write_text(model.head.to_json_string())
    if model.tokenizer:
        model.tokenizer.vocabulary.save(folder / "vocab.txt")
        write_json(folder / TOKENIZER_CONFIG_NAME, {"do_lower_case": model.tokenizer.do_lower_case})
