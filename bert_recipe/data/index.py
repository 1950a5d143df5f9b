"""Where a record file's blocks start. Built in one verifying pass, and cached outside the input folder."""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Callable

from bert_recipe import files
from bert_recipe.data import tfrecord
from bert_recipe.errors import UserError

logger = logging.getLogger(__name__)

RECORDS_PER_BLOCK = 64
_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class FileIndex:
    record_count: int
    digest: str
    block_offsets: list[int]


def load_index(path: str, on_progress: Callable[[], None] = lambda: None) -> FileIndex:
    """The index of `path`, from the cache if the file has not changed since it was made."""
    key = hashlib.sha256(json.dumps(_identity(path)).encode()).hexdigest()
    cached = files.cache_dir() / f"index-v{_FORMAT_VERSION}" / f"{key}.json"
    try:
        return FileIndex(**files.read_json(cached))
    except (UserError, TypeError):
        index = _scan(path, on_progress)
    try:
        files.write_atomically(cached, json.dumps(vars(index)))
    except UserError as error:
        logger.debug("The index of %s is not cached. %s", path, error)
    return index


def _identity(path: str) -> tuple[str, int, int]:
    if files.is_remote(path):
        import tensorflow as tf

        remote = tf.io.gfile.stat(path)
        return path, remote.length, remote.mtime_nsec
    try:
        local = os.stat(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    # Unlike the modification time, the change time cannot be preserved by a tool that rewrites the file.
    return os.path.realpath(path), local.st_size, local.st_ctime_ns


def _scan(path: str, on_progress: Callable[[], None]) -> FileIndex:
    digest = hashlib.sha256()
    offsets = []
    count = 0
    for offset, payload in tfrecord.read_records(path):
        if count % RECORDS_PER_BLOCK == 0:
            offsets.append(offset)
            on_progress()
        digest.update(payload)
        count += 1
    return FileIndex(count, digest.hexdigest(), offsets)
