"""The order of training examples: a pure function of the dataset's size and the seed.

Each epoch permutes blocks of neighbouring examples, then shuffles the examples within each pool of blocks.
Reads stay local, and any place in the stream is reached without replaying what came before it.
Checkpoints store a place in this stream, so its constants and its hash are part of their format.
"""

import functools
from collections.abc import Iterator

import numpy as np

EXAMPLES_PER_BLOCK = 64
BLOCKS_PER_POOL = 256
_POOL_SIZE = EXAMPLES_PER_BLOCK * BLOCKS_PER_POOL


def _scramble(values: np.ndarray) -> np.ndarray:
    """A bijection of 64-bit words, with SplitMix64's constants."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))


def _permutation(size: int, *keys: int) -> np.ndarray:
    """NumPy's own generators may change between its releases, which would change a resumed run."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = _scramble(state ^ np.uint64(key))
    return np.argsort(_scramble(_scramble(np.arange(size, dtype=np.uint64)) ^ state))


class ShuffledOrder:
    """An endless stream of example numbers, in which each epoch holds every example once."""

    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        self._seed = seed
        self._blocks = functools.lru_cache(1)(self._shuffle_blocks)
        self._pool = functools.lru_cache(1)(self._shuffle_pool)

    def span(self, start: int, count: int) -> Iterator[tuple[int, int]]:
        """The example number and the epoch at `count` consecutive places of the stream."""
        for place in range(start, start + count):
            epoch, offset = divmod(place, self._size)
            # The last block is short, and so is the pool that it falls in.
            missing = -self._size % EXAMPLES_PER_BLOCK
            if offset >= (self._blocks(epoch)[1] + 1) * _POOL_SIZE - missing:
                offset += missing
            pool, within = divmod(offset, _POOL_SIZE)
            yield int(self._pool(epoch, pool)[within]), epoch

    def _shuffle_blocks(self, epoch: int) -> tuple[np.ndarray, int]:
        blocks = _permutation(-(-self._size // EXAMPLES_PER_BLOCK), self._seed, epoch)
        return blocks, int(blocks.argmax()) // BLOCKS_PER_POOL

    def _shuffle_pool(self, epoch: int, pool: int) -> np.ndarray:
        blocks = self._blocks(epoch)[0][pool * BLOCKS_PER_POOL : (pool + 1) * BLOCKS_PER_POOL]
        members = (blocks[:, None] * EXAMPLES_PER_BLOCK + np.arange(EXAMPLES_PER_BLOCK)).ravel()
        members = members[members < self._size]
        return members[_permutation(len(members), self._seed, epoch, pool)]
