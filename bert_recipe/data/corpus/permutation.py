"""A random permutation that is computed where it is asked for, and so takes no memory."""

import random

import numpy as np

_ROUNDS = 8
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def permute(indices: np.ndarray, size: int, key: str) -> np.ndarray:
    """Where the permutation of `range(size)` that `key` selects sends `indices`.

    A Feistel network permutes the numbers below a power of four. Applying it again to any result that is out
    of range ("cycle walking") narrows that to a permutation of `range(size)`.
    """
    half_bits = max((size.bit_length() + 1) // 2, 4)  # Narrower halves mix badly.
    generator = random.Random(key)
    round_keys = [np.uint64(generator.getrandbits(64)) for _ in range(_ROUNDS)]
    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & ((1 << half_bits) - 1)
        for round_key in round_keys:
            mixed = (right + round_key) * _GOLDEN_RATIO
            mixed = (mixed ^ (mixed >> 32)) * _GOLDEN_RATIO
            left, right = right, left ^ (mixed >> (64 - half_bits))
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
