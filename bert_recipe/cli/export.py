"""Writes a pre-trained or fine-tuned model for transformers, for the original's code or for serving."""

from bert_recipe.cli import model_flags
from bert_recipe.cli.flags import Flags

EXAMPLE = "bert-recipe export --checkpoint=results/base --format=huggingface --output_dir=my-bert"


def define(flags: Flags) -> None:
    model_flags.define(flags)
    flags.group("Output")
    flags.choice("format", "huggingface", ("huggingface", "tf1", "saved_model"), "What to write.")
    flags.path("output_dir", "Where to write. An earlier export there is replaced.", required=True)


def run(flags: Flags) -> None:
    from bert_recipe.model.export import export

    export(
        flags.checkpoint,
        flags.output_dir,
        flags.format,
        config_file=flags.bert_config_file,
        vocab_file=flags.vocab_file,
        do_lower_case=flags.do_lower_case,
    )
