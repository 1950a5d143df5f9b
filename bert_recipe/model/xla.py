"""All that the model uses of TensorFlow beyond its public interface. Check it when the version changes."""

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier


def is_tracing() -> bool:
    """Whether XLA will compile the function that is being traced."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def barrier(*values: tf.Tensor) -> list[tf.Tensor]:
    """Keeps XLA from merging what makes `values` with what uses them."""
    return xla_optimization_barrier(list(values)) if is_tracing() else list(values)
