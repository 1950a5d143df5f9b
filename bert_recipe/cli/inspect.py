"""Describes a set of records, shows a few of them, and verifies every checksum."""

import os

from bert_recipe.cli.flags import Flags
from bert_recipe.data.inspection import describe_records
from bert_recipe.data.manifest import SPLIT_NAMES
from bert_recipe.data.vocabulary import load_vocab
from bert_recipe.errors import UserError

EXAMPLE = "bert-recipe inspect records --num_examples=5"


def define(flags: Flags) -> None:
    flags.allow_arguments()
    flags.group("Records")
    flags.paths("input_file", "Files, folders or patterns. They may also be given as plain arguments.")
    flags.path("vocab_file", "Shows examples as text. Default: the vocabulary beside the manifest.")
    flags.integer("num_examples", 3, "How many records to show.", minimum=0)


def run(flags: Flags) -> None:
    sources = [*flags.arguments, *(flags.input_file or ())]
    if not sources:
        raise UserError("Name the records to inspect, as in: bert-recipe inspect records")
    vocabulary = load_vocab(flags.vocab_file) if flags.vocab_file else None
    # The folder that create-pretraining-data wrote stands for its splits, each described by itself.
    splits = [os.path.join(sources[0], name) for name in SPLIT_NAMES] if len(sources) == 1 else []
    record_sets = [[split] for split in splits if os.path.isdir(split)] or [sources]
    for number, record_set in enumerate(record_sets):
        print(("\n" if number else "") + describe_records(record_set, vocabulary, flags.num_examples))
