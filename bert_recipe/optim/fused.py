"""The passes over all tensors that close a window, as programs that each take a group of tensors."""

from collections.abc import Sequence

import tensorflow as tf

from bert_recipe.optim.parameter import Slots
from bert_recipe.optim.rules import AdamWeightDecayOptimizer, Scalars

Gradients = Sequence[tf.Tensor]


def times(gradients: Gradients, factor: tf.Tensor) -> Gradients:
    return [gradient * tf.cast(factor, gradient.dtype) for gradient in gradients]


class FusedPasses:
    """State comes in as arguments, so groups with the same shapes share one compilation."""

    def __init__(
        self,
        optimizer: AdamWeightDecayOptimizer,
        clip_gradient: float | None,
        group_size: int | None,
        jit_compile: bool,
    ) -> None:
        count = len(optimizer.parameters)
        size = group_size or count
        self._groups = [slice(start, start + size) for start in range(0, count, size)]
        self._optimizer = optimizer
        self._clip_gradient = clip_gradient
        compiled = tf.function(jit_compile=jit_compile, autograph=False)
        self._squared_norm, self._update, self._zero = map(compiled, (self._sum_squares, self._apply, _zero))

    def squared_norm(self, gradients: Gradients, unscaling: tf.Tensor) -> tf.Tensor:
        return tf.add_n([self._squared_norm(gradients[group], unscaling) for group in self._groups])

    def update(
        self,
        gradients: Gradients,
        unscaling: tf.Tensor,
        clipping: tf.Tensor,
        scalars: Scalars,
        present: tf.Tensor,
    ) -> None:
        slots = [self._optimizer.slots(parameter) for parameter in self._optimizer.parameters]
        flags = tf.unstack(present)
        for group in self._groups:
            self._update(slots[group], gradients[group], flags[group], unscaling, clipping, scalars)

    def zero(self, variables: Sequence[tf.Variable]) -> None:
        for group in self._groups:
            self._zero(variables[group])

    def _unscale(self, gradients: Gradients, unscaling: tf.Tensor) -> Gradients:
        gradients = times(gradients, unscaling)
        if limit := self._clip_gradient:
            # An overflow must survive the clipping, to be seen by the vote.
            return [tf.where(tf.math.is_finite(g), tf.clip_by_value(g, -limit, limit), g) for g in gradients]
        return gradients

    def _sum_squares(self, gradients: Gradients, unscaling: tf.Tensor) -> tf.Tensor:
        sums = (tf.reduce_sum(tf.square(gradient)) for gradient in self._unscale(gradients, unscaling))
        return tf.add_n([tf.cast(total, tf.float32) for total in sums])

    def _apply(
        self,
        slots: Sequence[Slots],
        gradients: Gradients,
        present: Sequence[tf.Tensor],
        unscaling: tf.Tensor,
        clipping: tf.Tensor,
        scalars: Scalars,
    ) -> None:
        gradients = times(self._unscale(gradients, unscaling), clipping)
        for one, gradient, is_present in zip(slots, gradients, present, strict=True):
            self._optimizer.update(one, gradient, scalars, is_present)


def _zero(variables: Sequence[tf.Variable]) -> None:
    for variable in variables:
        variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)
