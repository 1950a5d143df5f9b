"""Dropout without generator state: a mask is a hash of a key, a site's name and the element's place.

The backward pass recomputes a mask for less than it would cost to store it, and a resumed run draws the
masks that the unbroken run would have drawn.
"""

import hashlib
import zlib

import numpy as np
import tensorflow as tf

# Odd multipliers with good avalanche, from Wellons' search for 32-bit hashes.
_FIRST_MULTIPLIER = 0x7FEB352D
_SECOND_MULTIPLIER = 0x846CA68B


def dropout_key(*counters: int) -> np.ndarray:
    """A key for one forward pass. Any change in `counters` gives unrelated masks."""
    return np.frombuffer(hashlib.blake2b(repr(counters).encode(), digest_size=8).digest(), "<u4")


def _word(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)


def _fold(words: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, _word(shift)))


def _hash(words: tf.Tensor) -> tf.Tensor:
    return _fold(_fold(_fold(words, 16) * _word(_FIRST_MULTIPLIER), 15) * _word(_SECOND_MULTIPLIER), 16)


def _axis_hashes(size: tf.Tensor, key: tf.Tensor, site: str) -> tf.Tensor:
    places = tf.cast(tf.range(size), tf.uint32)
    return _hash(_hash(places + _hash(key[0] + _word(zlib.crc32(site.encode())))) + key[1])


def keep_mask(shape: tf.Tensor, rate: float, key: tf.Tensor, site: str) -> tf.Tensor:
    """True with probability `1 - rate`. Rows and columns get a full hash; an element only mixes the two."""
    rows = _axis_hashes(tf.reduce_prod(shape[:-1]), key, f"{site}/rows")
    columns = _axis_hashes(shape[-1], key, f"{site}/columns")
    words = tf.bitwise.bitwise_xor(tf.reshape(rows, tf.concat([shape[:-1], [1]], 0)), columns)
    words = _fold(words * _word(_FIRST_MULTIPLIER), 15) * _word(_SECOND_MULTIPLIER)
    return words >= _word(int(rate * 2**32))


def dropout(values: tf.Tensor, rate: float, key: tf.Tensor | None, site: str) -> tf.Tensor:
    """Without a key, as in evaluation, `values` pass unchanged."""
    if key is None or rate == 0:
        return values
    keep = keep_mask(tf.shape(values), rate, key, site)
    return tf.ensure_shape(
        tf.where(keep, values * (1 / (1 - rate)), tf.zeros((), values.dtype)), values.shape
    )
