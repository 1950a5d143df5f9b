"""Small files, read as people save them and written so that a crash leaves the old or the new one."""

import codecs
import contextlib
import json
import os
from pathlib import Path
from typing import Any

from bert_recipe.errors import UserError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Whether `path` names one of TensorFlow's file systems, such as `gs://`."""
    return "://" in os.fspath(path)


def detect_encoding(head: bytes, default: str = "utf-8") -> str:
    """The encoding that a byte-order mark at the start of `head` declares, else `default`."""
    return next((name for mark, name in _BYTE_ORDER_MARKS if head.startswith(mark)), default)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    if is_remote(path):
        import tensorflow as tf  # Takes seconds, which tools that work on local text should not pay.

        try:
            with tf.io.gfile.GFile(path, "rb") as file:
                return file.read()
        except tf.errors.OpError as error:
            raise UserError(f"Cannot read {path}: {error.message}") from None
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: str | os.PathLike[str], encoding: str = "utf-8") -> str:
    """A whole text file, without its byte-order mark and with every line ending as "\\n"."""
    raw = read_bytes(path)
    encoding = detect_encoding(raw, encoding)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not valid {encoding}. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None


def sync(path: str | os.PathLike[str]) -> None:
    """Waits until a local file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces the local file `path` in one step, and durably. Makes its folder if need be."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(target)
        sync(target.parent)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise UserError(f"Cannot write {target}: {error.strerror}.") from None


def cache_dir() -> Path:
    """Where built wheels and record indexes are kept. Everything in it can be made again."""
    if chosen := os.environ.get("BERT_RECIPE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "bert-recipe"
