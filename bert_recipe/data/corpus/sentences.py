"""Cuts paragraphs into sentences."""

from collections.abc import Iterator

import sentencex

_MAX_PASSAGE_CHARACTERS = 10_000


def split_sentences(paragraph: str, language: str) -> list[str]:
    return [sentence for passage in passages(paragraph) for sentence in sentencex.segment(language, passage)]


def passages(line: str) -> Iterator[str]:
    """Cuts a very long line, after a full stop or at a space if it can.

    That bounds the memory of later steps, and the text that an unclosed quote hides from the splitter.
    """
    start = 0
    while len(line) > (limit := start + _MAX_PASSAGE_CHARACTERS):
        cuts = (line.rfind(mark, start, limit) + 1 for mark in (". ", "\N{IDEOGRAPHIC FULL STOP}", " "))
        end = next(filter(None, cuts), limit)
        yield line[start:end]
        start = end
    yield line[start:]
