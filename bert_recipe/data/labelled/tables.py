"""Named columns of a CSV, TSV or JSON Lines file, as spreadsheets and scripts save them."""

import csv
import json
import logging
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from bert_recipe.data.decoding import JSON_LINES, extension, json_objects, read_lines
from bert_recipe.errors import UserError, suggestion

logger = logging.getLogger(__name__)

_NO_SEPARATOR = "\x1f"  # For a table of one column, whose commas need no quotes.
_SEPARATORS = (_NO_SEPARATOR, "\t", ",", ";", "|")
_LINES_SEARCHED_FOR_HEADER = 30
_MAX_CELL_CHARACTERS = 2**31 - 1


class Row(NamedTuple):
    line: int  # Where it starts, from 1.
    cells: list[str]


class TableFormat(NamedTuple):
    """What is known of a published file. In a user's own, all of it is detected."""

    unquoted: bool = False  # Quotation marks are text, wherever they stand.
    header: tuple[str, ...] = ()  # The columns of a tab-separated file that does not name them.
    has_broken_rows: bool = False  # They are left out with a warning.


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]

    @property
    def width(self) -> int:
        """Spreadsheets may add empty columns at the end."""
        return max(number for number, name in enumerate(self.names, 1) if name)

    def fits(self, row: Row) -> bool:
        return len(row.cells) >= self.width and not any(row.cells[self.width :])


def read_table(
    path: str, columns: Sequence[str], encoding: str = "utf-8", known: TableFormat | None = None
) -> list[Row]:
    """The cells in `columns`, whose names match in any letter case. Empty rows are passed over."""
    lines = read_lines(path, encoding)
    first = next(filter(str.strip, lines), None)
    if first is None:
        raise UserError(f"{path} is empty.")
    if extension(path) in (".json", *JSON_LINES) or re.match(r'\s*\{\s*"', first):
        rows = [_json_row(path, *numbered, columns) for numbered in json_objects(enumerate(lines, 1), path)]
    else:
        rows = _delimited_rows(path, lines, columns, known or TableFormat())
    if not rows:
        raise UserError(f"{path} has no rows below its header.")
    return rows


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _find_column(place: str, names: Sequence[str], wanted: str) -> int:
    found = [number for number, name in enumerate(names) if name == wanted]
    found = found or [number for number, name in enumerate(names) if _key(name) == _key(wanted)]
    if len(found) > 1:
        raise UserError(f"{place}: {len(found)} columns are named {wanted!r}. Rename all but one.")
    if not found:
        raise UserError(
            f"{place}: no column {wanted!r} among {list(names)!r:.200}.{suggestion(wanted, names)} "
            "Name the columns with --text_column and --label_column."
        )
    return found[0]


def _json_row(path: str, line: int, record: dict[str, Any], columns: Sequence[str]) -> Row:
    place, names = f"{path}, line {line}", list(record)
    cells = []
    for column in columns:
        value = record[names[_find_column(place, names, column)]]
        if isinstance(value, list | dict):
            raise UserError(f"{place}: {column!r} is {value!r:.40}. It must be one string or number.")
        text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
        cells.append(unicodedata.normalize("NFC", text).strip())  # Escaped accents have only now appeared.
    return Row(line, cells)


def _delimited_rows(path: str, lines: list[str], columns: Sequence[str], known: TableFormat) -> list[Row]:
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    header = _Header(0, "\t", list(known.header)) if known.header else _find_header(lines, columns)
    wanted = [_find_column(f"{path}, line {header.line}", header.names, column) for column in columns]
    unquoted = known.unquoted and not (header.line and '"' in lines[header.line - 1])
    rows = _split_rows(path, lines, header, unquoted)

    if misfits := [row for row in rows if not header.fits(row)]:
        line, cells = misfits[0]
        fault = f"{path}, line {line}: {len(cells)} cells where there should be {header.width}."
        if not known.has_broken_rows or len(misfits) == len(rows):
            raise UserError(f"{fault} A text that holds the separator or a line break needs double quotes.")
        logger.warning("%s Rows like this are left out: %d in all.", fault, len(misfits))
    return [
        Row(row.line, [row.cells[number] for number in wanted])
        for row in rows
        if header.fits(row) and row.cells != header.names  # Joined files repeat their header.
    ]


def _find_header(lines: Sequence[str], columns: Sequence[str]) -> _Header:
    """The first line that names most of `columns`. Titles and Excel's `sep=` may stand above it."""
    wanted = set(map(_key, columns))
    candidates = []
    for number, line in enumerate(lines[:_LINES_SEARCHED_FOR_HEADER], 1):
        readings = (
            _Header(number, separator, [name.strip() for name in names])
            for separator in _SEPARATORS
            for names in csv.reader([line], delimiter=separator, skipinitialspace=True)
        )
        candidates += sorted(readings, key=lambda header: -len(header.names))
    return max(
        candidates or [_Header(1, ",", [])],
        key=lambda header: len(wanted.intersection(map(_key, header.names))),
    )


def _split_rows(path: str, lines: list[str], header: _Header, unquoted: bool) -> list[Row]:
    if header.separator not in ("\t", _NO_SEPARATOR):
        return _split_quoted(path, lines, header)
    # Spreadsheets quote the cells of a tab-separated file. Most scripts do not, and then a text that opens
    # with a quotation mark must not swallow the rows below it.
    numbered = enumerate(lines[header.line :], header.line + 1)
    plain = _tidy([Row(number, line.split(header.separator)) for number, line in numbered])
    if unquoted:
        return plain
    try:
        quoted = _split_quoted(path, lines, header)
    except UserError:
        return plain
    swallows_rows = len(quoted) < len(plain) and header.width > 1 and all(map(header.fits, plain))
    return plain if swallows_rows else quoted


def _split_quoted(path: str, lines: list[str], header: _Header) -> list[Row]:
    body = (f"{line.rstrip(' ')}\n" for line in lines[header.line :])
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=True, strict=True)
    rows, start = [], header.line + 1
    try:
        for cells in reader:
            rows.append(Row(start, cells))
            start = header.line + reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{path}, line {start}: a cell opens with a quotation mark and does not end with one. "
            'Put the whole text in double quotes, and write each one inside it as "".'
        ) from None
    return _tidy(rows)


def _tidy(rows: list[Row]) -> list[Row]:
    stripped = (Row(line, [cell.strip() for cell in cells]) for line, cells in rows)
    return [row for row in stripped if any(row.cells)]
