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
    """Callers divide beforehand, so the sum of the ranks' shares is no larger than the largest gradient."""

    def __init__(
        self, world: World, wire_dtype: tf.DType, *, loss_is_scaled: bool, jit_compile: bool
    ) -> None:
        self._world = world
        self._wire_dtype = wire_dtype
        self._needs_own_scale = wire_dtype == tf.float16 and not loss_is_scaled
        self._pack = tf.function(self._to_buckets, jit_compile=jit_compile, autograph=False)

    def __call__(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        scale = self._fit_to_float16(gradients) if self._needs_own_scale else None
        plan = plan_buckets([gradient.shape.num_elements() for gradient in gradients])
        summed: list[tf.Tensor] = []
        previous: list[tf.Tensor] = []
        for number, (members, bucket) in enumerate(zip(plan, self._pack(gradients, scale), strict=True)):
            # One at a time: Horovod fuses whatever happens to be ready, which reorders the additions.
            with tf.control_dependencies(previous):
                previous = [self._world.sum(bucket, f"gradients_{number}")]
            pieces = tf.split(previous[0], [gradients[index].shape.num_elements() for index in members])
            for index, piece in zip(members, pieces, strict=True):
                piece = tf.cast(tf.reshape(piece, gradients[index].shape), gradients[index].dtype)
                summed.append(piece if scale is None else piece / tf.cast(scale, piece.dtype))
        return summed

    def _to_buckets(self, gradients: Sequence[tf.Tensor], scale: tf.Tensor | None) -> list[tf.Tensor]:
        if scale is not None:
            gradients = [gradient * tf.cast(scale, gradient.dtype) for gradient in gradients]
        flat = [tf.cast(tf.reshape(gradient, [-1]), self._wire_dtype) for gradient in gradients]
        plan = plan_buckets([values.shape[0] for values in flat])
        return [tf.concat([flat[index] for index in members], 0) for members in plan]

    def _fit_to_float16(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        """Without a loss scale, the power of two that brings the largest possible sum just within range."""
        largest = tf.reduce_max(
            [tf.cast(tf.reduce_max(tf.abs(gradient)), tf.float32) for gradient in gradients]
        )
        bound = self._world.maximum(largest, "largest_gradient") * self._world.size
        exponent = tf.math.ceil(tf.math.log(bound) / tf.math.log(2.0))
        return 2.0 ** tf.minimum(_FLOAT16_SAFE_EXPONENT - exponent, 100.0)
