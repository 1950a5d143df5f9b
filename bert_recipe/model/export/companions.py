"""The small files that make exported weights usable alone."""

from pathlib import Path

from bert_recipe.data.vocabulary import tokenizer_files
from bert_recipe.model.config import BertConfig
from bert_recipe.model.head_info import HEAD_NAME
from bert_recipe.model.sources.base import CONFIG_NAME
from bert_recipe.model.trained import TrainedModel


def write_companions(model: TrainedModel, config: BertConfig, folder: Path) -> None:
    """The files that a run's folder has beside its checkpoints."""
    (folder / CONFIG_NAME).write_text(config.to_json_string())
    if model.head:
        (folder / HEAD_NAME).write_text(model.head.to_json_string())
    if model.tokenizer:
        for name, text in tokenizer_files(model.tokenizer.vocabulary, model.tokenizer.do_lower_case).items():
            (folder / name).write_text(text, encoding="utf-8")
