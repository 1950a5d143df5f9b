"""What the fine-tuning tasks share: the model they start from, and the files that describe the result."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from bert_recipe.data.labelled.framing import Framer
from bert_recipe.data.labelled.splits import Split
from bert_recipe.data.tokenization import FullTokenizer
from bert_recipe.data.vocabulary import Vocabulary, load_vocab, tokenizer_files
from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.model import weights
from bert_recipe.model.config import BertConfig
from bert_recipe.model.head_info import HEAD_NAME, HeadInfo
from bert_recipe.model.layers import ModelOptions
from bert_recipe.model.task_heads import BertForFineTuning
from bert_recipe.training.config import TrainingConfig
from bert_recipe.training.origin import find_model, find_source
from bert_recipe.training.task import Task

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Inputs:
    paths: Mapping[Split, str]  # Only those that the run needs.
    max_seq_length: int
    predict_batch_size: int


@dataclasses.dataclass(frozen=True)
class Start:
    """The model that a run starts from or resumes."""

    config: BertConfig
    tokenizer: FullTokenizer
    head: HeadInfo | None  # If it has been fine-tuned already.
    source: str | None

    def labels(self, kind: str) -> tuple[str, ...]:
        """Those of its head, if that is of this kind."""
        return self.head.labels if self.head and self.head.kind == kind else ()


def find_start(
    config: TrainingConfig,
    world: World,
    *,
    config_file: str | None,
    vocab_file: str | None,
    do_lower_case: bool | None,
) -> Start:
    """Whatever is not given comes with the weights. Rank 0 reads them."""
    model, inherited = find_model(config_file, config, world)

    def describe_source() -> tuple[str | None, dict[str, Any] | None, bool | None]:
        if not (source := find_source(config)):
            return None, None, None
        head = weights.find_head(source)
        return source, dataclasses.asdict(head) if head else None, weights.find_lower_case(source)

    source, head, was_lower_case = world.on_chief(describe_source)
    with world.failing_together():
        vocabulary = _choose_vocabulary(vocab_file, inherited, model)
        if do_lower_case is None:
            do_lower_case = not vocabulary.is_cased() if was_lower_case is None else was_lower_case
        tokenizer = FullTokenizer(vocabulary, do_lower_case)
    if not source and config.do_train:
        logger.warning("There is no --init_checkpoint, so the model starts from random weights.")
    return Start(model, tokenizer, HeadInfo(**head) if head else None, source)


def _choose_vocabulary(vocab_file: str | None, inherited: Vocabulary | None, model: BertConfig) -> Vocabulary:
    vocabulary = load_vocab(vocab_file) if vocab_file else inherited
    if vocabulary is None:
        raise UserError("No vocabulary comes with the model. Pass --vocab_file.")
    vocabulary.check_fits(model.vocab_size)
    if inherited and inherited.pieces != vocabulary.pieces:
        logger.warning("--vocab_file=%s differs from the model's own, %s.", vocab_file, inherited.source)
    return vocabulary


class FineTuning(Task):
    """A subclass reads its files and sets `head` when it is made, which involves no other rank."""

    head: HeadInfo
    model: BertForFineTuning

    def __init__(self, start: Start, inputs: Inputs, *, segments: int) -> None:
        self.config, self.start, self.inputs = start.config, start, inputs
        if inputs.max_seq_length > self.config.max_position_embeddings:
            raise UserError(
                f"--max_seq_length={inputs.max_seq_length} is more than the model's max_position_embeddings, "
                f"{self.config.max_position_embeddings}. Lower it."
            )
        if segments > self.config.type_vocab_size:
            raise UserError(
                "This task has pairs of texts, and needs a model whose type_vocab_size is 2 or more."
            )
        self.framer = Framer(start.tokenizer, inputs.max_seq_length)

    def build_model(self, options: ModelOptions) -> BertForFineTuning:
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
        return BertForFineTuning(self.config, self.head, options)

    def run_files(self) -> Mapping[str, str]:
        tokenizer = self.start.tokenizer
        contents = tokenizer_files(tokenizer.vocabulary, tokenizer.do_lower_case)
        return contents | {HEAD_NAME: self.head.to_json_string()}

    def settings(self) -> Mapping[str, Any]:
        return {"the head": _describe(self.head)}

    @staticmethod
    def as_tsv(rows: Sequence[Sequence[Any]]) -> str:
        return "".join("\t".join(map(_cell, row)) + "\n" for row in rows)


def _describe(head: HeadInfo) -> str:
    return head.kind.replace("_", " ") + (f" into {', '.join(head.labels)}" if head.has_labels else "")


def _cell(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)
