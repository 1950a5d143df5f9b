"""Sums gradients over the ranks, in a few fixed buckets and in a chosen type."""

from collections.abc import Sequence

import tensorflow as tf

from bert_recipe.distributed.world import World

# Large enough to hide a collective's latency, small enough to bound the memory that its copies take.
BUCKET_VALUES = 1 << 24
_FLOAT16_SAFE_EXPONENT = 15


def plan_buckets(sizes: Sequence[int], limit: int = BUCKET_VALUES) -> list[list[int]]:
    """Runs of neighbouring tensors with at most `limit` values, or one tensor that is larger."""
    buckets: list[list[int]] = []
    room = 0
    for index, size in enumerate(sizes):
        if size > room or not buckets:
            buckets.append([])
            room = limit
        buckets[-1].append(index)
        room -= size
    return buckets


class GradientSum:
    """Callers divide beforehand, so the sum of the ranks' shares is no larger than the largest gradient.

    A bucket is packed while the one before it is on the wire, and is unpacked straight into its totals. So
    at most two buckets exist at a time, and never a copy of all gradients.
    """

    def __init__(
        self, world: World, wire_dtype: tf.DType, *, loss_is_scaled: bool, jit_compile: bool
    ) -> None:
        self._world = world
        self._wire_dtype = wire_dtype
        self._needs_own_scale = wire_dtype == tf.float16 and not loss_is_scaled
        self._pack, self._unpack = (
            tf.function(body, jit_compile=jit_compile, autograph=False) for body in (self._to_bucket, _spread)
        )

    def in_place(self, totals: Sequence[tf.Variable]) -> None:
        self._reduce(totals, totals, tf.ones(()), tf.ones(()), adds=False)

    def add_to(
        self, totals: Sequence[tf.Variable], gradients: Sequence[tf.Tensor], before: tf.Tensor, after: float
    ) -> None:
        """The gradients are multiplied by `before` for the wire, and their sums by `after`."""
        self._reduce(totals, gradients, before, tf.constant(after), adds=True)

    def _reduce(
        self,
        totals: Sequence[tf.Variable],
        gradients: Sequence[tf.Tensor],
        before: tf.Tensor,
        after: tf.Tensor,
        *,
        adds: bool,
    ) -> None:
        if self._needs_own_scale:
            scale = self._fit_to_float16(gradients, before)
            before, after = before * scale, after / scale
        total = self._world.sum_bfloat16 if self._wire_dtype == tf.bfloat16 else self._world.sum
        summed: list[tf.Tensor] = []
        unpacked: list[tf.Tensor] = []
        for number, members in enumerate(plan_buckets([one.shape.num_elements() for one in totals])):
            with tf.control_dependencies(unpacked[-2:-1]):
                bucket = self._pack([gradients[index] for index in members], before)
            # One at a time: Horovod fuses whatever happens to be ready, which reorders the additions.
            with tf.control_dependencies(summed[-1:]):
                summed.append(total(bucket, f"gradients_{number}"))
            unpacked.append(self._unpack([totals[index] for index in members], summed[-1], after, adds))

    def _to_bucket(self, gradients: Sequence[tf.Tensor], factor: tf.Tensor) -> tf.Tensor:
        scaled = (tf.reshape(one * tf.cast(factor, one.dtype), [-1]) for one in gradients)
        return tf.concat([tf.cast(values, self._wire_dtype) for values in scaled], 0)

    def _fit_to_float16(self, gradients: Sequence[tf.Tensor], factor: tf.Tensor) -> tf.Tensor:
        """Without a loss scale, the power of two that brings the largest possible sum just within range."""
        largest = tf.reduce_max(
            [tf.cast(tf.reduce_max(tf.abs(gradient)), tf.float32) for gradient in gradients]
        )
        bound = self._world.maximum(largest * tf.abs(factor), "largest_gradient") * self._world.size
        exponent = tf.math.ceil(tf.math.log(bound) / tf.math.log(2.0))
        return 2.0 ** tf.minimum(_FLOAT16_SAFE_EXPONENT - exponent, 100.0)


def _spread(totals: Sequence[tf.Variable], bucket: tf.Tensor, factor: tf.Tensor, adds: bool) -> tf.Tensor:
    """Returns a token, for what must wait until the bucket is free."""
    pieces = tf.split(bucket, [total.shape.num_elements() for total in totals])
    for total, piece in zip(totals, pieces, strict=True):
        values = tf.cast(tf.reshape(piece, total.shape), total.dtype) * tf.cast(factor, total.dtype)
        (total.assign_add if adds else total.assign)(values, read_value=False)
    return tf.identity(factor)
