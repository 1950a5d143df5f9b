"""A loss whose gradient is its batch, so that a test can hand the optimizer any gradient."""

import tensorflow as tf

from optimization import create_optimizer


def linear_loss(variables):
    def loss(*gradients):
        pairs = zip(variables, gradients, strict=True)
        return tf.add_n([tf.reduce_sum(tf.cast(v, tf.float32) * tf.cast(g, tf.float32)) for v, g in pairs])

    return loss


def one_tensor(initial, dtype=tf.float32, rate=0.1, **options):
    """A variable and its optimizer. With `beta_1` 0, `received` shows the last gradient that was applied."""
    variable = tf.Variable(initial, dtype=dtype, name="kernel")
    options = {"beta_1": 0.0, "jit_compile": False, **options}
    return variable, create_optimizer(linear_loss([variable]), rate, 1000, 0, variables=[variable], **options)


def received(train_op):
    return train_op.parameters[0].m.numpy()
