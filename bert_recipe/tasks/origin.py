"""Which model a run trains: the one in its settings, or the one that comes with its weights."""

import dataclasses
import logging
from typing import Any, NamedTuple

from bert_recipe.data.tokenization import FullTokenizer
from bert_recipe.data.vocabulary import Vocabulary, load_vocab
from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.model import bundle, weights
from bert_recipe.model.config import ModelConfig, config_from_dict, read_config
from bert_recipe.model.head_info import HeadInfo
from bert_recipe.tasks.configs import FineTuneConfig
from bert_recipe.training.config import EncoderTrainConfig

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """The model that fine-tuning starts from or resumes."""

    config: ModelConfig
    tokenizer: FullTokenizer
    head: HeadInfo | None  # If it has been fine-tuned already.
    source: str | None

    def labels(self, kind: str) -> tuple[str, ...]:
        """Those of its head, if that is of this kind."""
        return self.head.labels if self.head and self.head.kind == kind else ()


def _find_source(config: EncoderTrainConfig) -> str | None:
    """Where the weights come from. A checkpoint in the output folder takes precedence."""
    return config.folder if bundle.saved_steps(config.folder) else config.init_checkpoint


def find_model(config: EncoderTrainConfig, world: World) -> tuple[ModelConfig, Vocabulary | None]:
    """The model's config, and the vocabulary that its weights go with if that is known."""

    def find() -> tuple[dict[str, Any], tuple[str, ...] | None, str | None]:
        source, config_file = _find_source(config), config.bert_config_file
        model = read_config(config_file) if config_file else source and weights.find_config(source)
        if not model and config.init_checkpoint:
            model = weights.find_config(config.init_checkpoint)
        if not model:
            raise UserError("The model's sizes are not known. Pass --bert_config_file, such as base.")
        if config_file and source and source == config.init_checkpoint:
            weights.compare_config(model, source)
        vocab_file = weights.find_vocab(source) if source else None
        return model.to_dict(), load_vocab(vocab_file).pieces if vocab_file else None, vocab_file

    model, pieces, source = world.on_chief(find)
    return config_from_dict(model), Vocabulary(tuple(pieces), source) if pieces else None


def find_start(config: FineTuneConfig, world: World) -> Start:
    """Whatever is not given comes with the weights. The chief reads them."""
    model, inherited = find_model(config, world)

    def describe_source() -> tuple[str | None, dict[str, Any] | None, bool | None]:
        if not (source := _find_source(config)):
            return None, None, None
        head = weights.find_head(source)
        return source, dataclasses.asdict(head) if head else None, weights.find_lower_case(source)

    source, head, was_lower_case = world.on_chief(describe_source)
    with world.failing_together():
        vocabulary = load_vocab(config.vocab_file) if config.vocab_file else inherited
        if vocabulary is None:
            raise UserError("No vocabulary comes with the model. Pass --vocab_file.")
        vocabulary.check_fits(model.vocab_size)
        if inherited and inherited.pieces != vocabulary.pieces:
            logger.warning(
                "--vocab_file=%s differs from the model's own, %s.", config.vocab_file, inherited.source
            )
        choices = config.do_lower_case, was_lower_case, not vocabulary.is_cased()
        tokenizer = FullTokenizer(vocabulary, next(choice for choice in choices if choice is not None))
    if not source and config.do_train:
        logger.warning("There is no --init_checkpoint, so the model starts from random weights.")
    return Start(model, tokenizer, HeadInfo(**head) if head else None, source)
