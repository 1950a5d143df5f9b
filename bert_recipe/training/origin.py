"""Which model a run trains: the one in the flags, or the one that comes with its checkpoint."""

from typing import Any

from bert_recipe.data.vocabulary import Vocabulary, load_vocab
from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.model import bundle, weights
from bert_recipe.model.config import BertConfig
from bert_recipe.training.config import TrainingConfig


def find_source(config: TrainingConfig) -> str | None:
    """Where the weights come from. A checkpoint in the output folder takes precedence."""
    return config.output_dir if bundle.saved_steps(config.output_dir) else config.init_checkpoint


def find_model(
    config_file: str | None, config: TrainingConfig, world: World
) -> tuple[BertConfig, Vocabulary | None]:
    """The model's config, and the vocabulary that its weights go with if that is known."""

    def find() -> tuple[dict[str, Any], tuple[str, ...] | None, str | None]:
        source = find_source(config)
        model = (
            BertConfig.from_json_file(config_file) if config_file else source and weights.find_config(source)
        )
        if not model and config.init_checkpoint:
            model = weights.find_config(config.init_checkpoint)
        if not model:
            raise UserError(
                "The model's sizes are not known. Pass --bert_config_file, such as configs/bert_base.json."
            )
        if config_file and source and source == config.init_checkpoint:
            weights.compare_config(model, source)
        vocab_file = weights.find_vocab(source) if source else None
        return model.to_dict(), load_vocab(vocab_file).pieces if vocab_file else None, vocab_file

    model, pieces, source = world.on_chief(find)
    return BertConfig(**model), Vocabulary(tuple(pieces), source) if pieces else None
