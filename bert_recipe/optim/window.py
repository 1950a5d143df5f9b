"""The gradients of the micro-batches since the last update."""

from collections.abc import Sequence

import tensorflow as tf

from bert_recipe.optim.fused import FusedPasses
from bert_recipe.optim.parameter import Parameter, zeros_like


class Window:
    """Not a `tf.Module`, which keeps it out of checkpoints: they are taken between updates."""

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
