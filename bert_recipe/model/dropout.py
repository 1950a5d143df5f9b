"""Dropout without generator state: a mask is a hash of a key, the layer's name and each element's index.

The backward pass recomputes a mask for less than it would cost to store it, and a resumed run draws the
masks that the unbroken run would have drawn.
"""

import hashlib
from typing import TypeAlias

import numpy as np
import tensorflow as tf

__all__ = ["dropout_key"]

Key: TypeAlias = tf.Tensor | None  # None turns dropout off, as in evaluation.

_GOLDEN_MULTIPLIER = 0x9E3779B1
# Each input bit changes about half the output bits with these. They are from Wellons' hash search.
_FIRST_MULTIPLIER = 0x7FEB352D
_SECOND_MULTIPLIER = 0x846CA68B


def dropout_key(*counters: int) -> np.ndarray:
    """A key for one forward pass. Any change in `counters` gives unrelated masks."""
    return _digest(",".join(map(str, counters)))


def _digest(text: str) -> np.ndarray:
    return np.frombuffer(hashlib.blake2b(text.encode(), digest_size=8).digest(), "<u4")


def _stir(words: tf.Tensor, multiplier: int, shift: int) -> tf.Tensor:
    words *= np.uint32(multiplier)
    return tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, np.uint32(shift)))


@tf.function(autograph=False)  # Traced once for each shape, not once for each layer.
def _keep_mask(like: tf.Tensor, threshold: int, key: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(like)
    # The indices are built from two short ranges, because XLA would store one long range as a huge constant.
    row_starts = tf.cast(tf.range(tf.reduce_prod(shape[:-1])), tf.uint32) * tf.cast(shape[-1], tf.uint32)
    places = tf.reshape(row_starts, tf.concat([shape[:-1], [1]], 0)) + tf.cast(tf.range(shape[-1]), tf.uint32)
    words = _stir(places + key[0], _GOLDEN_MULTIPLIER, 16)
    words = _stir(tf.bitwise.bitwise_xor(words, key[1]), _FIRST_MULTIPLIER, 15) * np.uint32(
        _SECOND_MULTIPLIER
    )
    return tf.ensure_shape(words >= np.uint32(threshold), like.shape)


def keep_mask(like: tf.Tensor, rate: float, key: tf.Tensor, site: str) -> tf.Tensor:
    return _keep_mask(tf.stop_gradient(like), int(rate * 2**32), tf.bitwise.bitwise_xor(key, _digest(site)))


def dropout(values: tf.Tensor, rate: float, key: Key, site: str) -> tf.Tensor:
    if key is None or rate == 0:
        return values
    return tf.where(keep_mask(values, rate, key, site), values * (1 / (1 - rate)), tf.zeros((), values.dtype))
