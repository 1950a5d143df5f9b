"""The flags of every command that reads text."""

from bert_recipe.cli.flags import Flags
from bert_recipe.data.corpus.settings import DOCUMENT_ENDS, LAYOUTS, Corpus


def define(flags: Flags, name: str = "input_file") -> None:
    flags.group("Text")
    flags.paths(
        name,
        "Files, folders or patterns, separated by commas. They may be compressed with gzip, bz2 or xz.",
        required=True,
    )
    flags.choice(
        "layout", Corpus.layout, LAYOUTS, "How the text is laid out. auto judges each file by its start."
    )
    flags.choice("document_end", Corpus.document_end, DOCUMENT_ENDS, "What ends a document in plain text.")
    flags.string(
        "text_key", Corpus.text_key, "The key in JSON Lines, or the column in Parquet, that holds the text."
    )
    flags.text_encoding()
    flags.string(
        "language", Corpus.language, "The language code whose rules split paragraphs into sentences."
    )
    flags.boolean(
        "do_lower_case", True, "Lower the text and strip its accents. Turn off for a cased vocabulary."
    )


def read(flags: Flags) -> Corpus:
    return Corpus(
        flags.input_file, flags.layout, flags.document_end, flags.text_key, flags.encoding, flags.language
    )
