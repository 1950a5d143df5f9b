"""One trainable variable together with what the optimizer keeps for it."""

from typing import Any, NamedTuple

import tensorflow as tf


def as_tf_variable(variable: Any) -> tf.Variable:
    """Unwraps a Keras 3 variable."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def zeros_like(variable: tf.Variable, name: str) -> tf.Variable:
    dtype = tf.float64 if variable.dtype == tf.float64 else tf.float32
    return tf.Variable(tf.zeros(variable.shape, dtype), trainable=False, name=name)


class Slots(NamedTuple):
    """A parameter as a function's argument. Parameters of one shape and kind share a compiled function."""

    master: tf.Variable
    half: tf.Variable | None  # The model's copy, if that is not the master.
    m: tf.Variable
    v: tf.Variable
    decays: bool
    adapts: bool


class Parameter(tf.Module):
    """`master` is what is updated: a float32 copy of a half-precision variable, else the variable itself."""

    def __init__(self, variable: Any) -> None:
        super().__init__()
        self.path: str = getattr(variable, "path", variable.name).removesuffix(":0")
        self.variable = self.master = as_tf_variable(variable)
        if self.variable.dtype.size < 4:
            self.master = zeros_like(self.variable, f"{self.path}/master")
            if tf.executing_eagerly():  # In a graph, the first update takes the variable's value.
                self.master.assign(tf.cast(self.variable, tf.float32))
        self.m = zeros_like(self.variable, f"{self.path}/adam_m")
        self.v = zeros_like(self.variable, f"{self.path}/adam_v")

    def slots(self, *, decays: bool, adapts: bool) -> Slots:
        half = None if self.master is self.variable else self.variable
        return Slots(self.master, half, self.m, self.v, decays, adapts)
