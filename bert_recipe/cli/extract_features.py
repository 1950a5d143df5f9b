"""Writes the hidden states of each token of each line of a text file, as JSON Lines."""

from bert_recipe.cli import model_flags
from bert_recipe.cli.flags import Flags

EXAMPLE = """
python extract_features.py --init_checkpoint=results/base --input_file=lines.txt \\
    --output_file=features.jsonl --layers=-1,-2
"""


def _parse_layers(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise ValueError("expected whole numbers with commas between them, such as -1,-2") from None


def define(flags: Flags) -> None:
    model_flags.define(flags, "init_checkpoint", alias="checkpoint")
    flags.group("Text and features")
    flags.path("input_file", "A sentence a line, or two joined by ' ||| '.", required=True)
    flags.text_encoding()
    flags.path("output_file", "Gets one JSON object for each line of the input.", required=True)
    flags.custom(
        "layers",
        None,
        "Encoder layers: 0 is the first and -1 the last. Default: the last four, as -1,-2,-3,-4.",
        _parse_layers,
    )
    flags.integer(
        "max_seq_length", None, "Longer lines are cut. Default: 128, or the model's limit.", minimum=3
    )
    flags.integer("batch_size", 32, "Lines that go through the model together.", minimum=1)
    flags.ignored(booleans=("use_tpu", "use_one_hot_embeddings"), others=("master", "num_tpu_cores"))


def run(flags: Flags) -> None:
    from bert_recipe.tasks.features import FeaturesConfig, extract_features

    config = FeaturesConfig(
        input_file=flags.input_file,
        output_file=flags.output_file,
        encoding=flags.encoding,
        layers=flags.layers,
        max_seq_length=flags.max_seq_length,
        batch_size=flags.batch_size,
    )
    extract_features(model_flags.load(flags), config)
