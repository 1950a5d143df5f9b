"""A corpus as a stream of documents. No more than one is in memory, and none spans two files."""

import collections
import io
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bert_recipe.data.corpus import formats
from bert_recipe.data.corpus.layouts import Layout, detect_layout
from bert_recipe.data.corpus.lines import Line, document_too_long, read_lines
from bert_recipe.data.corpus.settings import MAX_DOCUMENT_CHARACTERS, Corpus
from bert_recipe.data.corpus.sources import Source
from bert_recipe.data.decoding import HEAD_BYTES, NotTextError
from bert_recipe.errors import UserError

logger = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 1 << 20
_MANY_FILES = 8  # From here on, a collection of short prose files is taken for a document a file.


class Document(NamedTuple):
    lines: list[str]
    lines_are_sentences: bool  # Otherwise they are paragraphs.


def read_documents(
    corpus: Corpus, sources: Sequence[Source], advance: Callable[[int], None] = lambda count: None
) -> Iterator[Document]:
    """Logs each layout that it meets, and tells `advance` how many bytes of the files it has got through."""
    files_by_layout: collections.Counter[Layout] = collections.Counter()
    for source in sources:
        done = 0
        try:
            with open(source.path, "rb", buffering=HEAD_BYTES) as file:
                assert isinstance(file, io.BufferedReader)
                layout, parsed = _parse(file, source.path, corpus, len(sources) >= _MANY_FILES)
                for count, document in enumerate(_collect(parsed, layout, source.path)):
                    if count == 0:
                        if layout not in files_by_layout:
                            logger.info("%s: %s", source.path, layout)
                        files_by_layout[layout] += 1
                    yield document
                    if not file.closed and file.seekable():
                        advance(file.tell() - done)
                        done = file.tell()
        except NotTextError as error:
            if source.is_named:
                raise
            logger.warning("%s It is left out.", error)
        except OSError as error:
            raise UserError(f"Cannot read {source.path}: {error.strerror}.") from None
        advance(source.size - done)
    if len(files_by_layout) > 1:
        for layout, count in files_by_layout.most_common():
            logger.info("%d of the files: %s", count, layout)


def _parse(
    file: io.BufferedReader, path: str, corpus: Corpus, is_one_of_many: bool
) -> tuple[Layout, formats.Parsed]:
    if corpus.layout == "parquet" or file.peek(5).startswith(b"PAR1\x15"):
        return Layout("parquet"), formats.parse_parquet(file, path, corpus.text_key)
    rest = itertools.dropwhile(lambda line: not line[1], read_lines(file, path, corpus.encoding))
    sample, is_whole_file = _take_sample(rest)
    layout = detect_layout(path, [text for _, text in sample], corpus, is_whole_file and is_one_of_many)
    lines = itertools.chain(sample, rest)
    if layout.document_end:
        return layout, formats.parse_plain_text(lines, layout.document_end)
    if layout.name == "jsonl":
        return layout, formats.parse_json_lines(lines, path, corpus.text_key)
    return layout, formats.parse_wikiextractor(lines)


def _take_sample(lines: Iterator[Line]) -> tuple[list[Line], bool]:
    sample, characters = [], 0
    for line in lines:
        sample.append(line)
        if (characters := characters + len(line[1]) + 1) > _SAMPLE_CHARACTERS:
            return sample, False
    return sample, True


def _collect(parsed: formats.Parsed, layout: Layout, path: str) -> Iterator[Document]:
    lines: list[str] = []
    characters = first_number = 0
    for line in itertools.chain(parsed, [None]):
        if line is not None:
            if not lines:
                first_number, characters = line[0], 0
            lines.append(line[1])
            if (characters := characters + len(line[1]) + 1) > MAX_DOCUMENT_CHARACTERS + 1:
                raise document_too_long(
                    f"{path}, {'row' if layout.name == 'parquet' else 'line'} {first_number}"
                )
        elif lines:
            if layout.name == "wrapped":
                lines = [" ".join(block) for has_text, block in itertools.groupby(lines, bool) if has_text]
            if any(lines):
                yield Document(list(filter(None, lines)), layout.name == "sentences")
            lines = []
