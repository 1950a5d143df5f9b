"""A set of record files as one numbered sequence of payloads."""

import bisect
import functools
import glob
import hashlib
import itertools
import logging
import os
import re
from collections.abc import Iterable, Sequence

import numpy as np

from bert_recipe import files
from bert_recipe.data import order, tfrecord
from bert_recipe.data.index import RECORDS_PER_BLOCK, FileIndex, load_index
from bert_recipe.distributed import watchdog
from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError

logger = logging.getLogger(__name__)

_COMPANION_NAME = re.compile(
    r"^(readme|licen[cs]e|notice|checksums?|(md5|sha\d+)sums?|_success$|thumbs\.db$|desktop\.ini$)"
    r"|\.(txt|md|rst|json|ya?ml|log|csv|tsv|sh|py|md5|sha\d+|crc|idx|index)$",
    re.IGNORECASE,
)


def find_record_files(sources: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Expands files, folders and patterns, in the order given and by name within each."""
    found: dict[str, str] = {}
    for source in map(str, sources):
        paths = [path for path in sorted(_expand(source)) if not _is_companion(path)]
        if not paths:
            raise UserError(f"No record files found at {source}. Give a folder, a file or a pattern.")
        for path in paths:
            found.setdefault(path if files.is_remote(path) else os.path.realpath(path), path)
    return list(found.values())


def _expand(source: str) -> list[str]:
    if files.is_remote(source):
        import tensorflow as tf

        gfile = tf.io.gfile
        try:
            matches = gfile.glob(os.path.join(source, "*") if gfile.isdir(source) else source)
        except tf.errors.OpError as error:
            raise UserError(f"Cannot list {source}: {error.message}") from None
        return [path for path in matches if not gfile.isdir(path)]
    paths = []
    for match in [source] if os.path.exists(source) else glob.glob(source):
        paths += glob.glob(os.path.join(glob.escape(match), "*")) if os.path.isdir(match) else [match]
    return [path for path in paths if not os.path.isdir(path)]


def _is_companion(path: str) -> bool:
    """Whether this is one of the files that people keep beside their shards."""
    if not _COMPANION_NAME.search(os.path.basename(path)):
        return False
    with tfrecord.open_binary(path) as file:
        return not tfrecord.is_header(file.read(tfrecord.HEADER.size))


class RecordSet:
    """Random access to the records of several files, holding only recently used blocks in memory."""

    def __init__(self, sources: Sequence[str], world: World | None = None) -> None:
        """Every rank of `world` must call this: they share the work of indexing."""
        world = world or World()
        with world.failing_together():
            self.paths = find_record_files(sources)
        names = [os.path.basename(path) for path in self.paths]
        if any(theirs != names for theirs in world.gather_json(names)):
            raise UserError(f"The ranks see different files at {', '.join(sources)}. Copy all to each host.")
        with world.failing_together():
            mine = [vars(load_index(path, watchdog.beat)) for path in self.paths[world.rank :: world.size]]
        shares = world.gather_json(mine)
        indexes = [FileIndex(**shares[n % world.size][n // world.size]) for n in range(len(self.paths))]

        self.counts = {path: index.record_count for path, index in zip(self.paths, indexes, strict=True)}
        self.starts = [0, *itertools.accumulate(self.counts.values())]
        if not len(self):
            raise UserError(f"The files at {', '.join(sources)} hold no records.")
        for path in (path for path, count in self.counts.items() if not count):
            logger.warning("%s is empty.", path)
        self.fingerprint = hashlib.sha256("".join(i.digest for i in indexes).encode()).hexdigest()[:16]
        self._offsets = [np.array(index.block_offsets, np.int64) for index in indexes]
        # A block of the shuffle can straddle two blocks of a file.
        self._block = functools.lru_cache(2 * order.BLOCKS_PER_POOL)(self._read_block)

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> bytes:
        file, number = self._locate(index)
        block, within = divmod(number, RECORDS_PER_BLOCK)
        payloads = self._block(file, block)
        if within >= len(payloads):
            raise UserError(f"{self.paths[file]} has become shorter since it was indexed. Restore it.")
        return payloads[within]

    def describe(self, index: int) -> str:
        file, number = self._locate(index)
        return f"{self.paths[file]}, record {number + 1}"

    def _locate(self, index: int) -> tuple[int, int]:
        file = bisect.bisect_right(self.starts, index) - 1
        return file, index - self.starts[file]

    def _read_block(self, file: int, block: int) -> list[bytes]:
        records = tfrecord.read_records(self.paths[file], int(self._offsets[file][block]))
        return [payload for _, payload in itertools.islice(records, RECORDS_PER_BLOCK)]
