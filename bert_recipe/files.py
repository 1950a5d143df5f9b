"""Small files, read as people save them and written so that a crash leaves the old or the new one."""

import codecs
import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bert_recipe.errors import UserError

logger = logging.getLogger(__name__)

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


def exists(path: str) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    import tensorflow as tf

    try:
        return tf.io.gfile.exists(path)
    except tf.errors.OpError as error:
        raise UserError(f"Cannot read {path}: {error.message}") from None


def decode(raw: bytes, encoding: str, path: object, advice: str = "Save the file as UTF-8.") -> str:
    """The text of the file `path`, with every line ending as "\\n"."""
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not valid {encoding.removesuffix('-sig')}. {advice}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str]) -> str:
    """A whole Unicode file, without its byte-order mark."""
    raw = read_bytes(path)
    return decode(raw, detect_encoding(raw), path)


def read_json(path: str | os.PathLike[str]) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None


def parse_json_line(line: str, place: str) -> dict[str, Any]:
    try:
        record, fault = json.loads(line, strict=False), "not a JSON object"
    except (ValueError, RecursionError) as error:
        record, fault = None, f"not valid JSON ({getattr(error, 'msg', error)})"
    if not isinstance(record, dict):
        raise UserError(
            f"{place}: {fault}. JSON Lines has one whole object on each line. Mend the line, or convert a "
            "JSON array with jq -c '.[]'."
        )
    return record


def sync(path: str | os.PathLike[str]) -> None:
    """Waits until a local file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a file to write, which then replaces the local `path` in one step, and durably."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        sync(partial)
        partial.replace(target)
        sync(target.parent)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            raise UserError(f"Cannot write {target}: {error.strerror}.") from None
        raise


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def locked(lock_file: str | os.PathLike[str], busy_message: str | None = None) -> Iterator[None]:
    """Holds a lock on a local file, which is made if need be. The kernel releases it if the process dies.

    If another holds the lock, this raises `UserError(busy_message)`, or waits if there is no message.
    """
    import filelock  # Slow to import, and most commands never need it.

    path = Path(lock_file)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    except OSError as error:
        raise UserError(f"Cannot write to {path.parent}: {error.strerror}.") from None
    # A soft lock would outlive a killed job, and keep its successor out.
    lock = filelock.FileLock(path, blocking=busy_message is None, fallback_to_soft=False, thread_local=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except filelock.Timeout:
            raise UserError(busy_message) from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s). Run only one job on it.", path.parent, error.strerror)
        yield


def cache_dir() -> Path:
    """Where built wheels and record indexes are kept. Everything in it can be made again."""
    if chosen := os.environ.get("BERT_RECIPE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "bert-recipe"
