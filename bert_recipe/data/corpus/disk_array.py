"""An array in a scratch file.

It is read with `pread` and never mapped, so the pages belong to the system's cache and not to the process,
whose memory then stays the same for any size of corpus.
"""

import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

_ITEMS_PER_CHUNK = 1 << 16


class DiskArray:
    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the same file, through a descriptor of its own."""
        return DiskArray, (self._path, self.dtype)

    def __len__(self) -> int:
        return os.fstat(self._descriptor).st_size // self.dtype.itemsize

    def extend(self, values: ArrayLike) -> None:
        with open(self._path, "ab") as file:
            file.write(np.asarray(values, self.dtype).tobytes())

    def read_bytes(self, start: int, stop: int) -> bytes:
        return os.pread(self._descriptor, (stop - start) * self.dtype.itemsize, start * self.dtype.itemsize)

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self.read_bytes(start, stop), self.dtype)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return np.frombuffer(b"".join(self.read_bytes(at, at + 1) for at in indices.tolist()), self.dtype)

    def chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        """The whole array in order, each chunk with the index of its first item."""
        for start in range(0, len(self), _ITEMS_PER_CHUNK):
            yield start, self.read(start, start + _ITEMS_PER_CHUNK)
