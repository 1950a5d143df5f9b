"""One trainable variable together with what the optimizer keeps for it."""

from typing import Any

import tensorflow as tf


def as_tf_variable(variable: Any) -> tf.Variable:
    """Unwraps a Keras 3 variable."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def zeros_like(variable: tf.Variable, name: str) -> tf.Variable:
    dtype = tf.float64 if variable.dtype == tf.float64 else tf.float32
    return tf.Variable(tf.zeros(variable.shape, dtype), trainable=False, name=name)


class Parameter(tf.Module):
    """`master` is what the optimizer updates: a float32 copy of a half-precision variable, else the variable."""

    def __init__(self, variable: Any) -> None:
        super().__init__()
        self.path: str = getattr(variable, "path", variable.name).removesuffix(":0")
        self.variable = self.master = as_tf_variable(variable)
        if self.variable.dtype.size < 4:
            self.master = tf.Variable(
                tf.cast(self.variable, tf.float32), trainable=False, name=f"{self.path}/master"
            )
        self.m = zeros_like(self.variable, f"{self.path}/adam_m")
        self.v = zeros_like(self.variable, f"{self.path}/adam_v")

    def assign(self, value: tf.Tensor) -> None:
        """Sets the master, and the model's variable from it."""
        self.master.assign(value)
        if self.master is not self.variable:
            self.variable.assign(tf.cast(value, self.variable.dtype))
