"""Turns text into shuffled, masked pre-training records."""

import dataclasses

from bert_recipe.cli import corpus_flags
from bert_recipe.cli.flags import Flags
from bert_recipe.data.corpus.creation import create_records
from bert_recipe.data.corpus.output import RecordFiles, RecordFolder
from bert_recipe.data.corpus.settings import RecordSettings
from bert_recipe.data.vocabulary import load_vocab
from bert_recipe.errors import UserError

EXAMPLE = """
bert-recipe create-pretraining-data --input_file=corpus --output_dir=records \\
    --vocab_file=google-bert/bert-base-uncased
"""


def define(flags: Flags) -> None:
    corpus_flags.define(flags)
    flags.path(
        "vocab_file",
        "A vocab.txt, a model's folder, or a model's name on the Hugging Face Hub.",
        required=True,
    )

    flags.group("Output")
    flags.path("output_dir", "Gets train/, eval/, the vocabulary and a manifest.")
    flags.paths("output_file", "In place of --output_dir: record files to fill, separated by commas.")
    flags.real(
        "eval_fraction",
        None,
        "The share of documents for eval/, which gets at least two. Default: 0.01; 0 below 20 documents.",
    )
    flags.integer("num_workers", None, "Processes to use. Default: one for each core.", minimum=1)

    default = RecordSettings()
    flags.group("Records")
    flags.integer("max_seq_length", default.max_seq_length, "Tokens in a record, padding included.")
    flags.integer(
        "max_predictions_per_seq", default.max_predictions_per_seq, "The most targets in a record.", minimum=1
    )
    flags.real(
        "masked_lm_prob", default.masked_lm_prob, "The share of tokens to predict.", minimum=0, maximum=1
    )
    flags.boolean("do_whole_word_mask", default.do_whole_word_mask, "Predict all pieces of a word, or none.")
    flags.real(
        "short_seq_prob",
        default.short_seq_prob,
        "The share of documents cut into shorter records.",
        minimum=0,
        maximum=1,
    )
    flags.integer(
        "dupe_factor",
        default.dupe_factor,
        "How often the text is paired and masked anew. 1 is enough for training with --dynamic_masking.",
        minimum=1,
    )
    flags.integer("random_seed", default.random_seed, "The same seed gives the same bytes.", minimum=0)


def run(flags: Flags) -> None:
    settings = RecordSettings(
        **{field.name: getattr(flags, field.name) for field in dataclasses.fields(RecordSettings)}
    )
    corpus, output = corpus_flags.read(flags), _output(flags)
    create_records(corpus, load_vocab(flags.vocab_file), settings, output, flags.num_workers)


def _output(flags: Flags) -> RecordFiles | RecordFolder:
    if bool(flags.output_dir) == bool(flags.output_file):
        raise UserError("Give either --output_dir or --output_file. See --help.")
    if flags.output_dir:
        return RecordFolder(flags.output_dir, flags.eval_fraction)
    if flags.eval_fraction:
        raise UserError(
            "--eval_fraction needs --output_dir: --output_file has no place for held-out records."
        )
    return RecordFiles(flags.output_file)
