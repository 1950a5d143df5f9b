"""Finds the text in a file's bytes, whatever their compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable
from typing import Any

from bert_recipe import files
from bert_recipe.data import tfrecord
from bert_recipe.errors import UserError

HEAD_BYTES = 1 << 16
JSON_LINES = (".jsonl", ".ndjson")
ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding, such as --encoding=cp1252."
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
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


class NotTextError(UserError):
    """The file is of another kind altogether, as opposed to text with a fault."""


def extension(path: str) -> str:
    """In lower case, and that of the contents if the file is compressed."""
    return os.path.splitext(re.sub(r"\.(gz|bz2|xz)$", "", path.lower()))[1]


def decompress(file: io.BufferedReader) -> io.BufferedReader:
    for magic, open_compressed in _DECOMPRESSORS.items():
        if re.match(magic, file.peek(HEAD_BYTES)):
            return io.BufferedReader(open_compressed(file), HEAD_BYTES)
    return file


def find_encoding(sample: bytes, path: str, requested: str) -> str:
    """The encoding of a file that starts with `sample`. Raises `NotTextError` if it has none."""
    for magic, kind in _OTHER_FORMATS.items():
        if re.match(magic, sample, re.DOTALL):
            raise NotTextError(f"{path} is {kind}.")
    encoding = _choose_encoding(sample, requested)
    if _is_binary(sample[:HEAD_BYTES], encoding):
        raise NotTextError(f"{path} is not text. If it is, name its encoding, such as --encoding=utf-16-le.")
    return encoding


def read_text(path: str, encoding: str) -> str:
    """A whole file. `encoding` applies only if it is not Unicode, so that one run may mix both kinds."""
    try:
        raw = decompress(io.BufferedReader(io.BytesIO(files.read_bytes(path)))).read()
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {path}: {error}. Get a whole copy of it.") from None
    return files.decode(raw, find_encoding(raw, path, encoding), path, ENCODING_ADVICE)


def _is_binary(head: bytes, encoding: str) -> bool:
    """A stray zero byte, or text in the wrong encoding, does not make a file binary."""
    text = head.decode(encoding, "replace")
    garbage = text.count("\0") + text.count("\ufffd")
    return tfrecord.is_header(head) or ("\0" in text and garbage > max(len(text) / 20, 3))


def _choose_encoding(sample: bytes, requested: str) -> str:
    """What the bytes prove outranks `requested`."""
    if declared := files.detect_encoding(sample, default=""):
        return declared
    if codecs.lookup(requested).name.startswith(("utf-16-", "utf-32-")):
        return requested
    # In UTF-16 the spaces and line ends of any script put zero bytes on one side of the pairs.
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) / 50, 10 * min(even, odd), 3):
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        is_utf8 = not codecs.getincrementaldecoder("utf-8")().decode(sample).isascii()
    except UnicodeDecodeError:
        is_utf8 = False
    return "utf-8" if is_utf8 else requested
