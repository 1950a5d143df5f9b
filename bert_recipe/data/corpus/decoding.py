"""A file's bytes as numbered lines of text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from bert_recipe import files
from bert_recipe.data import tfrecord
from bert_recipe.data.corpus.settings import MAX_DOCUMENT_CHARACTERS
from bert_recipe.errors import UserError

Line = tuple[int, str]  # Its number, from 1, and its text without the space around it.

_HEAD_BYTES = 1 << 16
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive or an Office document. Unpack it, or save it as plain text",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Decompress it, or use gzip, bz2 or xz",
    rb".{257}ustar(\x00|  \x00)": "a tar archive. Unpack it",
    rb"%PDF-": "a PDF. Extract its text",
    rb"\{\\rtf": "in Rich Text Format. Save it as plain text",
}

# A decoder works ahead of the line being read, so its own error could not tell the line. This handler
# leaves a character that no valid text decodes to, and the line is found by that.
_UNDECODABLE = "\udfff"
codecs.register_error("bert_recipe.mark", lambda error: (_UNDECODABLE, error.end))


class NotTextError(UserError):
    """The file is of another kind altogether, as opposed to text with a fault."""


def read_lines(file: io.BufferedReader, path: str, encoding: str) -> Iterator[Line]:
    number = 0
    try:
        with _open_text(file, path, encoding) as text:
            while line := text.readline(MAX_DOCUMENT_CHARACTERS + 2):
                number += 1
                if len(line) > MAX_DOCUMENT_CHARACTERS + 1:
                    raise document_too_long(f"{path}, line {number}")
                if _UNDECODABLE in line:
                    raise UserError(
                        f"{path}, line {number}: not valid {text.encoding.removesuffix('-sig')}. Save the "
                        "file as UTF-8, or name its encoding, such as --encoding=cp1252."
                    )
                # Files joined end to end have byte-order marks inside. DOS ends a file with Ctrl-Z.
                yield number, line.strip().strip("\ufeff\x1a").strip()
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise UserError(
            f"Cannot read {path} beyond line {number}: {error}. Get a whole copy of it."
        ) from None


def document_too_long(place: str) -> UserError:
    return UserError(
        f"{place}: this document has over {MAX_DOCUMENT_CHARACTERS:,} characters, which is the limit. "
        "Put a blank line between documents, or pass --document_end=line if each line is one."
    )


def _open_text(file: io.BufferedReader, path: str, encoding: str) -> io.TextIOWrapper:
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, file.peek(_HEAD_BYTES)):
            file = io.BufferedReader(decompress(file), _HEAD_BYTES)
            break
    head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    for magic, kind in _OTHER_FORMATS.items():
        if re.match(magic, head, re.DOTALL):
            raise NotTextError(f"{path} is {kind}.")
    encoding = _choose_encoding(head, encoding)
    if _is_binary(head, encoding):
        raise NotTextError(f"{path} is not text. If it is, name its encoding, such as --encoding=utf-16-le.")
    return io.TextIOWrapper(file, encoding, errors="bert_recipe.mark", newline=None)


def _is_binary(head: bytes, encoding: str) -> bool:
    """A stray zero byte, or text in the wrong encoding, does not make a file binary."""
    text = head.decode(encoding, "replace")
    garbage = text.count("\0") + text.count("\ufffd")
    return tfrecord.is_header(head) or ("\0" in text and garbage > max(len(text) / 20, 3))


def _choose_encoding(head: bytes, requested: str) -> str:
    """What the bytes prove outranks `requested`, so one folder may mix Unicode with a legacy encoding."""
    if declared := files.detect_encoding(head, default=""):
        return declared
    if codecs.lookup(requested).name.startswith(("utf-16-", "utf-32-")):
        return requested
    # In UTF-16 the spaces and line ends of any script put zero bytes on one side of the pairs.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 50, 10 * min(even, odd), 3):
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        is_utf8 = not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeDecodeError:
        is_utf8 = False
    return "utf-8" if is_utf8 else requested
