"""Dropout without generator state: a mask is a hash of a key, a site's name and the element's place.

The backward pass recomputes a mask for less than it would cost to store it, and a resumed run draws the
masks that the unbroken run would have drawn.
"""

import hashlib

import numpy as np
import tensorflow as tf

__all__ = ["dropout_key"]

_GOLDEN_MULTIPLIER = 0x9E3779B1
# Odd multipliers with good avalanche, from Wellons' search for 32-bit hashes.
_FIRST_MULTIPLIER = 0x7FEB352D
_SECOND_MULTIPLIER = 0x846CA68B


def dropout_key(*counters: int) -> np.ndarray:
    """A key for one forward pass. Any change in `counters` gives unrelated masks."""
    return _digest(",".join(map(str, counters)))


def _digest(text: str) -> np.ndarray:
    return np.frombuffer(hashlib.blake2b(text.encode(), digest_size=8).digest(), "<u4")


def _word(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)


def _stir(words: tf.Tensor, multiplier: int, shift: int) -> tf.Tensor:
    words *= _word(multiplier)
    return tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, _word(shift)))


@tf.function(autograph=False)  # Traced once for each shape, not once for each site.
def _keep_mask(like: tf.Tensor, threshold: int, key: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(like)
    # Places are built from two short ranges. One long range would be folded into a huge constant.
    row_starts = tf.cast(tf.range(tf.reduce_prod(shape[:-1])), tf.uint32) * tf.cast(shape[-1], tf.uint32)
    places = tf.reshape(row_starts, tf.concat([shape[:-1], [1]], 0)) + tf.cast(tf.range(shape[-1]), tf.uint32)
    words = _stir(places + key[0], _GOLDEN_MULTIPLIER, 16)
    words = _stir(tf.bitwise.bitwise_xor(words, key[1]), _FIRST_MULTIPLIER, 15) * _word(_SECOND_MULTIPLIER)
    return tf.ensure_shape(words >= _word(threshold), like.shape)


def dropout(values: tf.Tensor, rate: float, key: tf.Tensor | None, site: str) -> tf.Tensor:
    """Without a key, as in evaluation, `values` pass unchanged."""
    if key is None or rate == 0:
        return values
    site_key = tf.bitwise.bitwise_xor(key, _digest(site))
    keep = _keep_mask(tf.stop_gradient(values), int(rate * 2**32), site_key)
    return tf.where(keep, values * (1 / (1 - rate)), tf.zeros((), values.dtype))
