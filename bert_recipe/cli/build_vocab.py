"""Trains a WordPiece vocabulary on the same text that create-pretraining-data reads."""

from bert_recipe.cli import corpus_flags
from bert_recipe.cli.flags import Flags
from bert_recipe.data.corpus.vocab_training import build_vocab

EXAMPLE = "bert-recipe build-vocab --input_file=corpus --output_file=vocab.txt --vocab_size=16000"


def define(flags: Flags) -> None:
    corpus_flags.define(flags)
    flags.group("Vocabulary")
    flags.path("output_file", "Where to write it, a piece a line.", required=True)
    flags.integer("vocab_size", 30522, "The most pieces to make, special tokens included.", minimum=1)
    flags.integer("min_frequency", 2, "How often a piece of several characters must occur.", minimum=1)


def run(flags: Flags) -> None:
    build_vocab(
        corpus_flags.read(flags),
        flags.output_file,
        flags.vocab_size,
        flags.do_lower_case,
        flags.min_frequency,
    )
