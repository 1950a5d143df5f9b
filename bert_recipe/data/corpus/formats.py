"""One parser for each layout. Each yields numbered lines of text, and `None` where a document ends."""

import html
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

from bert_recipe import files
from bert_recipe.data.corpus.layouts import WIKI_START
from bert_recipe.data.corpus.lines import Line
from bert_recipe.data.tokenization import replace_surrogates
from bert_recipe.errors import UserError

Parsed = Iterator[Line | None]

_WIKI_TITLE = re.compile(r'\stitle="(.*)"')
_LINE_END = re.compile(r"[\r\n]+")


def parse_plain_text(lines: Iterable[Line], document_end: str) -> Parsed:
    for line in lines:
        if line[1] or document_end == "file":
            yield line
        if document_end == "line" or (document_end == "blank_line" and not line[1]):
            yield None


def parse_wikiextractor(lines: Iterable[Line]) -> Parsed:
    title = None
    for number, text in lines:
        if text == "</doc>" or WIKI_START.match(text):
            title = html.unescape(found[1]).strip() if (found := _WIKI_TITLE.search(text)) else None
            yield None
        elif text:
            if title is None or html.unescape(text) != title:  # An article opens with its title again.
                yield number, text
            title = None


def parse_json_lines(lines: Iterable[Line], path: str, text_key: str) -> Parsed:
    for number, line in lines:
        if not line:
            continue
        place = f"{path}, line {number}"
        row = files.parse_json_line(line, place)
        if text_key not in row:
            raise _no_such_key(place, text_key, row)
        yield from _parse_field(row[text_key], number, place, text_key)


def parse_parquet(file: io.BufferedReader, path: str, text_key: str) -> Parsed:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path} is Parquet, which needs pyarrow. Run: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if text_key not in table.schema_arrow.names:
            raise _no_such_key(path, text_key, table.schema_arrow.names)
        batches = table.iter_batches(batch_size=64, columns=[text_key], use_threads=False)
        for number, value in enumerate((value for batch in batches for value in batch[0].to_pylist()), 1):
            yield from _parse_field(value, number, f"{path}, row {number}", text_key)
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error} Get a whole copy of it.") from None


def _parse_field(value: Any, number: int, place: str, text_key: str) -> Parsed:
    if value is None:
        return
    if not isinstance(value, str):
        raise UserError(
            f"{place}: {text_key!r} is {value!r:.40}, not a string. Name the text with --text_key."
        )
    for paragraph in _LINE_END.split(replace_surrogates(value)):
        yield number, paragraph.strip()
    yield None


def _no_such_key(place: str, text_key: str, keys: Iterable[str]) -> UserError:
    return UserError(f"{place}: no {text_key!r} among {list(keys)!r:.200}. Name the text with --text_key.")
