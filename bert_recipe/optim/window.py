"""A window's sums of gradients, and the passes over all tensors that close the window."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from bert_recipe.optim.rule import Parameter, Rule, Scalars, Slots, zeros_like

Gradients = Sequence[tf.Tensor]

# On its own, a smaller tensor would need thousands of updates to win back its compilation.
_SMALLEST_COMPILED_TENSOR = 1 << 16


class _Programs(NamedTuple):
    norm: Callable[..., tf.Tensor]
    update: Callable[..., None]
    zero: Callable[..., None]


def times(gradients: Gradients, factor: tf.Tensor) -> Gradients:
    return [gradient * tf.cast(factor, gradient.dtype) for gradient in gradients]


class FusedPasses:
    """State comes in as arguments, so groups with the same shapes share one compilation."""

    def __init__(
        self,
        optimizer: Rule,
        clip_gradient: float | None,
        group_size: int | None,
        jit_compile: bool,
    ) -> None:
        self._optimizer = optimizer
        self._clip_gradient = clip_gradient
        bodies = self._sum_squares, self._apply, _zero
        compiled = _Programs(*(tf.function(body, jit_compile=True, autograph=False) for body in bodies))
        # Inlined, a function would be optimised again for each tensor.
        uninlined = tf.function(autograph=False, experimental_attributes={"_noinline": True})
        plain = _Programs(*map(uninlined, bodies))

        sizes = [parameter.master.shape.num_elements() for parameter in optimizer.parameters]
        step = group_size or len(sizes)
        self._groups = []
        for start in range(0, len(sizes), step):
            gains = step > 1 or sizes[start] >= _SMALLEST_COMPILED_TENSOR
            self._groups.append((slice(start, start + step), compiled if jit_compile and gains else plain))

    def squared_norm(self, gradients: Gradients, unscaling: tf.Tensor) -> tf.Tensor:
        return tf.add_n([run.norm(gradients[group], unscaling) for group, run in self._groups])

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
        for group, run in self._groups:
            run.update(slots[group], gradients[group], flags[group], unscaling, clipping, scalars)

    def zero(self, variables: Sequence[tf.Variable]) -> None:
        for group, run in self._groups:
            run.zero(variables[group])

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


class Window:
    """The gradients since the last update. It is not a `tf.Module`, which keeps it out of checkpoints."""

    def __init__(self, parameters: Sequence[Parameter], passes: FusedPasses) -> None:
        self._passes = passes
        self.sums = [zeros_like(parameter.master, f"{parameter.path}/accum") for parameter in parameters]
        self.micro_batches = tf.Variable(0, dtype=tf.int64, trainable=False, name="local_step")
        # True for a parameter that no micro-batch has given a gradient.
        self.untouched = tf.Variable(tf.ones([len(parameters)], tf.bool), trainable=False, name="untouched")

    def add(self, gradients: Sequence[tf.Tensor], weight: tf.Tensor, missing: tf.Tensor) -> None:
        for total, gradient in zip(self.sums, gradients, strict=True):
            total.assign_add(tf.cast(weight, total.dtype) * gradient, read_value=False)
        self.untouched.assign(self.untouched & missing)
        self.micro_batches.assign_add(1)

    def clear(self) -> None:
        self._passes.zero(self.sums)
        self.untouched.assign(tf.ones(self.untouched.shape, tf.bool))
        self.micro_batches.assign(0)
