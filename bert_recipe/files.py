"""Paths, local or remote, and small files that are read as people save them and replaced in one step."""

import codecs
import contextlib
import glob
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from charset_normalizer.utils import identify_sig_or_bom

from bert_recipe.errors import UserError

logger = logging.getLogger(__name__)

_REMOTE_BLOCK_BYTES = 1 << 18  # Records are read in short stretches, so a longer read-ahead is wasted.


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a URL, such as `gs://bucket/records`."""
    return "://" in os.fspath(path)


def canonical(path: str) -> str:
    """The same string for each way of spelling one path."""
    return path.rstrip("/") if is_remote(path) else os.path.realpath(path)


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Reports a failure to read `path` as a UserError. Gives its fsspec file system, or None if it is local.

    Unlike `fsspec.open`, a file system's methods take no name for a pattern or for a chain of URLs.
    """
    # Each remote back end has its own kinds of error.
    failures = Exception if is_remote(path) else OSError
    try:
        if is_remote(path):
            import fsspec  # Slow to import, and most runs never need it.

            yield fsspec.url_to_fs(os.fspath(path).partition("::")[0])[0]
        else:
            yield None
    except UserError:
        raise
    except failures as error:
        if isinstance(error, ImportError):
            extra = os.fspath(path).partition("://")[0]
            raise UserError(f"Cannot read {path}: {error}. Run: pip install 'fsspec[{extra}]'") from None
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or repr(error)}.") from None


@contextlib.contextmanager
def open_binary(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    with (
        reading(path) as remote,
        remote.open(path, block_size=_REMOTE_BLOCK_BYTES) if remote else open(path, "rb") as file,
    ):
        yield file


def read_bytes(path: str | os.PathLike[str], limit: int = -1) -> bytes:
    with open_binary(path) as file:
        return file.read(limit)


def exists(path: str) -> bool:
    with reading(path) as remote:
        return (remote or os.path).exists(path)


def is_folder(path: str) -> bool:
    with reading(path) as remote:
        return (remote or os.path).isdir(path)


def expand(pattern: str) -> list[str]:
    """The paths that match, sorted. The part of `pattern` that exists is a plain name, such as `run[1]`."""
    if exists(pattern):
        return [pattern]
    folder = os.path.dirname(pattern)
    while os.path.basename(folder) and not exists(folder):
        folder = os.path.dirname(folder)
    return matches_in(folder, pattern.removeprefix(folder).lstrip("/"))


def matches_in(folder: str, pattern: str) -> list[str]:
    with reading(folder) as remote:
        if remote:
            root = remote._strip_protocol(folder)
            names = [name.removeprefix(root) for name in remote.glob(f"{glob.escape(root)}/{pattern}")]
        else:
            names = glob.glob(pattern, root_dir=folder or None, recursive=True)
    return sorted(os.path.join(folder, name.lstrip("/")) for name in names)


def encoding_of(head: bytes, named: str = "utf-8") -> str:
    """The encoding that a byte-order mark at the start of `head` declares, or else the `named` one."""
    return codecs.lookup(identify_sig_or_bom(head)[0] or named).name


def read_text(path: str | os.PathLike[str]) -> str:
    """A whole Unicode file, without its byte-order mark and with every line ending as "\\n"."""
    raw = read_bytes(path)
    try:
        text = raw.decode(encoding := encoding_of(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not valid {encoding}. Save the file as UTF-8.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | os.PathLike[str]) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None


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
