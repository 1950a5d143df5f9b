"""Tagged sentences from CoNLL-style files: a word and its tag a line, a blank line between sentences."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bert_recipe.data.dataset import Example
from bert_recipe.data.decoding import read_lines
from bert_recipe.data.labelled.framing import Framer
from bert_recipe.data.labelled.tables import Row, unquote
from bert_recipe.errors import UserError

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])(?:[-_](.+))?")
_DOCUMENT_START = "-DOCSTART-"
_COMMENT = re.compile(r"# [\w. ]+ = ")  # Such as "# id = 7". A bare "#" is a word.
_WORD_HEADING = re.compile(r"(word|token|text|form)s?", re.IGNORECASE)
_TAG_HEADING = re.compile(r"(ner[ _-]?)?(tag|label)s?|ner|entity", re.IGNORECASE)


class Sentence(NamedTuple):
    line: int  # Of its first word.
    words: list[str]
    tags: list[str] | None


def split_tag(tag: str) -> tuple[str, str]:
    """The prefix and the type: B-PER gives B and PER. A tag without a prefix counts as an I."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    found = _PREFIXED.fullmatch(tag)
    return (found[1], found[2] or "") if found else ("I", tag)


def tag_set(sentences: Sequence[Sentence]) -> tuple[str, ...]:
    """O first, then by type."""
    tags = {tag for sentence in sentences for tag in sentence.tags or ()}
    return tuple(sorted(tags, key=lambda tag: (tag != OUTSIDE, split_tag(tag)[::-1], tag)))


def read_sentences(
    path: str, encoding: str = "utf-8", word_column: int | None = None, tag_column: int | None = None
) -> list[Sentence]:
    """Columns count from 1, and are detected unless given. A file of one column has no tags."""
    rows = _rows(read_lines(path, encoding))
    filled = [row for row in rows if row.cells]
    if filled and (named := _named_columns(filled[0])):
        word_column, tag_column = word_column or named[0], tag_column or named[1]
        rows.remove(filled.pop(0))
    if not filled:
        raise UserError(f"{path} has no words.")
    width = collections.Counter(len(row.cells) for row in filled).most_common(1)[0][0]
    for line, cells in filled:
        if len(cells) != width:
            raise UserError(
                f"{path}, line {line}: {len(cells)} columns where other lines have {width}: {cells!r:.80}. "
                "A line holds one word and its tag, and a blank line ends a sentence."
            )
    word_at, tag_at = _find_columns(filled, word_column, tag_column) if width > 1 else (0, None)
    if tag_at is not None:
        if max(word_at, tag_at) >= width or word_at == tag_at:
            raise UserError(
                f"{path} has {width} columns, and cannot have words in column {word_at + 1} and tags in "
                f"column {tag_at + 1}. Set --word_column and --tag_column."
            )
        _check_columns(path, filled, word_at, tag_at)
    groups = (
        list(group) for is_text, group in itertools.groupby(rows, lambda row: bool(row.cells)) if is_text
    )
    return [
        Sentence(
            group[0].line,
            [row.cells[word_at] for row in group],
            None if tag_at is None else [row.cells[tag_at] for row in group],
        )
        for group in groups
    ]


def sentence_examples(
    sentence: Sentence, framer: Framer, tag_ids: Mapping[str, int] | None = None
) -> Iterator[Example]:
    """Each word is read at its first piece. A long sentence is cut between words, so none goes untagged."""
    tokenizer, room = framer.tokenizer, framer.room(1)
    words = [tokenizer.word_ids(word)[:room] or [tokenizer.unk_id] for word in sentence.words]
    labels = [tag_ids[tag] for tag in sentence.tags] if tag_ids and sentence.tags else [0] * len(words)
    starts = np.cumsum([0, *map(len, words)])
    first = 0
    while first < len(words):
        end = int(np.searchsorted(starts, starts[first] + room, "right")) - 1
        pieces = list(itertools.chain.from_iterable(words[first:end]))
        positions = 1 + starts[first:end] - starts[first]
        yield Example(*framer.frame(pieces), 0, positions, np.array(labels[first:end]))
        first = end


def _rows(lines: list[str]) -> list[Row]:
    """A row for each line that is not a comment. A row without cells ends a sentence."""
    split = _splitter([line.strip() for line in lines if line.strip()])
    rows = []
    for number, line in enumerate(lines, 1):
        cells = [cell.strip() for cell in split(line)]
        while cells and not cells[-1]:
            cells.pop()
        if not _COMMENT.match(line):
            rows.append(Row(number, [] if _DOCUMENT_START in cells else cells))
    return rows


def _splitter(lines: Sequence[str]) -> Callable[[str], list[str]]:
    def most_have(separator: str) -> bool:
        return 2 * sum(separator in line for line in lines) > len(lines)

    if most_have("\t"):
        return lambda line: list(map(unquote, line.split("\t")))
    for separator in filter(most_have, ";,"):
        return lambda line: next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return lambda line: re.split(r"[ \t]+", line.strip(" \t"))  # A no-break space is part of its word.


def _named_columns(row: Row) -> tuple[int, int] | None:
    """The columns of the words and of the tags, from 1, if `row` is a header."""
    words, tags = (
        [number for number, cell in enumerate(row.cells, 1) if heading.fullmatch(cell)]
        for heading in (_WORD_HEADING, _TAG_HEADING)
    )
    return (words[0], tags[-1]) if words and tags else None


def _find_columns(rows: Sequence[Row], word_column: int | None, tag_column: int | None) -> tuple[int, int]:
    """Counted from 0: the first column that is not tags or numbers, and the last that looks like tags."""
    columns = range(len(rows[0].cells))
    tagged = [n for n in columns if 2 * sum(_is_prefixed(row.cells[n]) for row in rows) > len(rows)]
    tag_at = tag_column - 1 if tag_column else (tagged or columns)[-1]
    worded = (n for n in columns if n != tag_at and not all(row.cells[n].isdigit() for row in rows))
    return word_column - 1 if word_column else next(worded, 0), tag_at


def _is_prefixed(tag: str) -> bool:
    return tag == OUTSIDE or bool(_PREFIXED.fullmatch(tag))


def _check_columns(path: str, rows: Sequence[Row], word_at: int, tag_at: int) -> None:
    """Refuses a tag without a prefix if others have one: it is a typing slip, and would become a class."""
    for line, cells in rows:
        if not (cells[word_at] and cells[tag_at]):
            raise UserError(
                f"{path}, line {line}: the word or its tag is missing. Add it or remove the line."
            )
    strays = [row for row in rows if not _is_prefixed(row.cells[tag_at])]
    tags = {row.cells[tag_at] for row in rows}
    if strays and (tags >= {"B", "I", OUTSIDE} or any(tag.startswith(("B-", "I-")) for tag in tags)):
        line, cells = strays[0]
        raise UserError(
            f"{path}, line {line}: the tag {cells[tag_at]!r:.40} is not O, and lacks the B- or I- that other "
            "tags have. Mend or remove the line."
        )
