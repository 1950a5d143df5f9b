"""Tells from the start of a file how its text is laid out."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from bert_recipe.data.corpus.sentences import split_sentences
from bert_recipe.data.corpus.settings import Corpus
from bert_recipe.data.decoding import JSON_LINES, extension

WIKI_START = re.compile(r"<doc(\s[^\n]*)?>$")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"]*"\s*:')
_LINES_TO_JUDGE = 200
_CHARACTERS_TO_JUDGE = 2000  # Of each line.
_DESCRIPTIONS = {
    "sentences": "a sentence a line",
    "paragraphs": "a paragraph a line",
    "wrapped": "paragraphs wrapped over several lines",
    "wikiextractor": "WikiExtractor output",
    "jsonl": "JSON Lines",
    "parquet": "Parquet",
    "blank_line": "a blank line ends a document",
    "line": "each line is a document",
    "file": "each file is a document",
}


class Layout(NamedTuple):
    name: str
    document_end: str | None = None  # Only plain text leaves this open.

    def __str__(self) -> str:
        flags = f"--layout={self.name}" + (
            f" --document_end={self.document_end}" if self.document_end else ""
        )
        return f"{'; '.join(_DESCRIPTIONS[part] for part in self if part)} ({flags})"


def detect_layout(path: str, sample: Sequence[str], corpus: Corpus, may_be_one_document: bool) -> Layout:
    """Fills in what `corpus` leaves on "auto". `sample` is the file's first lines, from one that has text."""
    name = corpus.layout
    if name == "auto":
        name = _detect_markup(path, sample) or _detect_plain_text(sample[:_LINES_TO_JUDGE], corpus.language)
    if name in ("wikiextractor", "jsonl"):
        return Layout(name)
    if corpus.document_end != "auto":
        return Layout(name, corpus.document_end)
    return Layout(name, _detect_document_end(name, sample, may_be_one_document))


def _detect_markup(path: str, sample: Sequence[str]) -> str | None:
    if any(map(WIKI_START.match, sample[:_LINES_TO_JUDGE])):
        return "wikiextractor"
    if extension(path) in JSON_LINES or _JSON_START.match("".join(sample[:3])):
        return "jsonl"
    return None


def _detect_plain_text(sample: Sequence[str], language: str) -> str:
    lines = [line[:_CHARACTERS_TO_JUDGE] for line in sample if line]
    with_several_sentences = [line for line in lines if len(split_sentences(line, language)) > 1]
    if len(with_several_sentences) > 0.1 * len(lines) and _is_wrapped(sample):
        return "wrapped"
    return "paragraphs" if sum(map(len, with_several_sentences)) > 0.3 * sum(map(len, lines)) else "sentences"


def _is_wrapped(sample: Sequence[str]) -> bool:
    """Whether most lines run up to a common margin and break off there in the middle of a sentence."""
    continued = [line for line, following in itertools.pairwise(sample) if line and following]
    if not continued:
        return False
    margin = sorted(map(len, continued))[len(continued) * 9 // 10]
    broken_off = [
        line for line in continued if len(line) > 0.7 * margin and (line[-1].isalnum() or line[-1] == ",")
    ]
    return margin <= 200 and len(broken_off) > 0.5 * len(continued)


def _detect_document_end(name: str, sample: Sequence[str], may_be_one_document: bool) -> str:
    """In doubt this prefers short documents, because a pair across two real ones would be labelled true."""
    if name == "sentences":
        return "blank_line"
    block_sizes = [len(list(block)) for has_text, block in itertools.groupby(sample, bool) if has_text]
    blank_lines_group_paragraphs = name == "paragraphs" and 2 < 2 * len(block_sizes) < sum(block_sizes)
    if may_be_one_document and not blank_lines_group_paragraphs:
        return "file"
    return "line" if name == "paragraphs" and len(block_sizes) == 1 else "blank_line"
