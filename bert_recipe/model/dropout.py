"""Dropout without generator state: a mask is a hash of a key, the layer's name and each element's index.

The backward pass recomputes a mask for less than it would cost to store it, and a resumed run draws the
masks that the unbroken run would have drawn.
"""

import hashlib
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from bert_recipe.model import ops

__all__ = ["dropout_key"]

Key: TypeAlias = tf.Tensor | None  # None turns dropout off, as in evaluation.

_GOLDEN_MULTIPLIER = 0x9E3779B1
# Each input bit changes about half the output bits with these. They are from Wellons' hash search.
_FIRST_MULTIPLIER = 0x7FEB352D
_SECOND_MULTIPLIER = 0x846CA68B
_TOP_BIT = 1 << 31


def dropout_key(*counters: int) -> np.ndarray:
    """A key for one forward pass. Any change in `counters` gives unrelated masks."""
    return _digest(",".join(map(str, counters)))


def _digest(text: str) -> np.ndarray:
    return np.frombuffer(hashlib.blake2b(text.encode(), digest_size=8).digest(), "<u4")


def _word(bits: int) -> np.int32:
    """The hash is on unsigned words, but XLA's softmax kernels for GPUs take only signed ones."""
    return np.uint32(bits).view(np.int32)


def _stir(words: tf.Tensor, multiplier: int, shift: int, in_softmax: bool) -> tf.Tensor:
    words *= _word(multiplier)
    if in_softmax:  # Those kernels have no shift either. The bits that it keeps fit a float32 exactly.
        high = tf.cast(
            tf.cast(tf.bitwise.bitwise_and(words, -(1 << shift)), tf.float32) * 0.5**shift, tf.int32
        )
    else:
        high = tf.bitwise.right_shift(words, shift)
    return tf.bitwise.bitwise_xor(words, tf.bitwise.bitwise_and(high, (1 << 32 - shift) - 1))


@tf.function(autograph=False)  # Traced once for each shape, not once for each layer.
def _keep_mask(like: tf.Tensor, threshold: int, key: tf.Tensor, in_softmax: bool) -> tf.Tensor:
    # The indices are built from a range for each axis, because XLA would store one long range.
    places = tf.zeros((), tf.int32)
    for size in tf.unstack(tf.shape(like)):
        places = places[..., None] * size + tf.range(size)
    words = _stir(places + key[0], _GOLDEN_MULTIPLIER, 16, in_softmax)
    words = _stir(tf.bitwise.bitwise_xor(words, key[1]), _FIRST_MULTIPLIER, 15, in_softmax)
    words *= _word(_SECOND_MULTIPLIER)
    # With their top bits flipped, signed words are in the order of unsigned ones.
    keep = tf.bitwise.bitwise_xor(words, _word(_TOP_BIT)) >= _word(threshold ^ _TOP_BIT)
    return tf.ensure_shape(keep, like.shape)


def keep_mask(like: tf.Tensor, rate: float, key: tf.Tensor, site: str, in_softmax: bool = False) -> tf.Tensor:
    """`in_softmax` gives the same mask, in a form that a GPU's softmax kernel can draw for itself."""
    # Without the barrier, XLA would see that both passes draw the same mask, and store it.
    site_key = ops.barrier(tf.bitcast(tf.bitwise.bitwise_xor(key, _digest(site)), tf.int32))
    return _keep_mask(tf.stop_gradient(like), int(rate * 2**32), site_key, in_softmax)


def dropout(values: tf.Tensor, rate: float, key: Key, site: str) -> tf.Tensor:
    if key is None or rate == 0:
        return values

    def drop(values: tf.Tensor) -> tf.Tensor:
        keep = keep_mask(values, rate, key, site)
        return tf.where(keep, values * (1 / (1 - rate)), tf.zeros((), values.dtype))

    return tf.custom_gradient(lambda values: (drop(values), drop))(values)
