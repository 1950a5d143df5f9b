"""The flags of the commands that use a trained model without training it."""

from typing import TYPE_CHECKING

from bert_recipe.cli.flags import Flags

if TYPE_CHECKING:
    from bert_recipe.model.trained import TrainedModel


def define(flags: Flags, name: str = "checkpoint", alias: str = "init_checkpoint") -> None:
    flags.group("Model")
    flags.path(
        name,
        "A checkpoint, a run's folder, a Hugging Face folder or a model's name on the Hub.",
        required=True,
    )
    flags.alias(alias, name)
    flags.path("bert_config_file", "The model's config. Default: the one that comes with it.")
    flags.path("vocab_file", "The vocabulary. Default: the one that comes with the model.")
    flags.boolean(
        "do_lower_case", None, "Lower the text. Default: as the model's tokenizer or its vocabulary shows."
    )


def load(flags: Flags) -> "TrainedModel":
    from bert_recipe.model.trained import TrainedModel

    return TrainedModel(flags.checkpoint, flags.bert_config_file, flags.vocab_file, flags.do_lower_case)
