"""What the fine-tuning tasks share: the model, and the files that describe the result."""

from collections.abc import Mapping, Sequence
from typing import Any

from bert_recipe.data.labelled.framing import Framer
from bert_recipe.data.labelled.splits import Split
from bert_recipe.errors import UserError
from bert_recipe.model.config import ModelConfig
from bert_recipe.model.head_info import HEAD_NAME, HeadInfo
from bert_recipe.model.heads import FineTuningModel
from bert_recipe.model.layers import ModelOptions
from bert_recipe.tasks.configs import FineTuneConfig
from bert_recipe.tasks.origin import Start
from bert_recipe.training.task import Task

Paths = Mapping[Split, str]  # Only the files that the run needs.


class FineTuning(Task):
    """A subclass reads its files and sets `head` when it is made, which involves no other rank."""

    config: ModelConfig
    head: HeadInfo
    model: FineTuningModel

    def __init__(self, start: Start, settings: FineTuneConfig, paths: Paths, *, segments: int) -> None:
        self.config, self.start, self.settings, self.paths = start.config, start, settings, paths
        if settings.max_seq_length > self.config.max_length:
            raise UserError(
                f"--max_seq_length={settings.max_seq_length} is more than the model's "
                f"max_position_embeddings, {self.config.max_length}. Lower it."
            )
        if segments > self.config.segment_count:
            raise UserError(
                "This task has pairs of texts, and needs a model whose type_vocab_size is 2 or more."
            )
        self.framer = Framer(start.tokenizer, settings.max_seq_length)

    def build_model(self, options: ModelOptions) -> FineTuningModel:
        before = self.start.head
        if (
            before
            and (before.kind, before.classes) != (self.head.kind, self.head.classes)
            and not self.train_data
        ):
            raise UserError(
                f"{self.start.source} has a head for {_describe(before)}, and this run needs one for "
                f"{_describe(self.head)}. Train one with --do_train, or use the command that fits the model."
            )
        return FineTuningModel(self.config, self.head, options)

    def run_files(self) -> Mapping[str, str]:
        return {**self.start.tokenizer.files, HEAD_NAME: self.head.to_json_string()}

    def identity(self) -> Mapping[str, Any]:
        return {"the head": _describe(self.head)}

    @staticmethod
    def as_tsv(rows: Sequence[Sequence[Any]]) -> str:
        return "".join("\t".join(map(_cell, row)) + "\n" for row in rows)


def _describe(head: HeadInfo) -> str:
    return head.kind.replace("_", " ") + (f" into {', '.join(head.labels)}" if head.has_labels else "")


def _cell(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)
