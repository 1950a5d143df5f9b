"""Matrix products on a CPU, in the forms that XLA has fast kernels for."""

import tensorflow as tf

from bert_recipe.model import xla
from bert_recipe.model.ops import Gradient

_WIDEST_TO_TRANSPOSE = 8192  # A second copy of the vocabulary's gradient would cost more than it saves.


def cpu_matmul(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """Half-precision operands go through float32 units, and the product is rounded back.

    That is what a tensor core computes, and the only fast way without one.
    """

    @tf.custom_gradient
    def product(a: tf.Tensor, b: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            of_b = _column_products(upstream, a) if transpose_b else _column_products(a, upstream)
            return tf.matmul(upstream, b, transpose_b=not transpose_b), of_b

        return tf.matmul(a, b, transpose_b=transpose_b), gradient

    wide = tf.cast(a, tf.float32), tf.cast(b, tf.float32)
    return tf.cast(product(*wide) if xla.is_tracing() else tf.matmul(*wide, transpose_b=transpose_b), a.dtype)


def projected_cross_entropy(
    states: tf.Tensor, table: tf.Tensor, bias: tf.Tensor, labels: tf.Tensor
) -> tf.Tensor:
    """`cross_entropy(states @ table.T + bias, labels)` in float32, with two fewer passes over the logits.

    The softmax is never normalised. Its divisor scales the small operand of each product instead.
    """
    targets = tf.stack([tf.range(tf.shape(labels)[0]), labels], 1)

    @tf.custom_gradient
    def loss(states: tf.Tensor, table: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
        products = tf.matmul(states, table, transpose_b=True)
        # Seeing the same sum twice, XLA would write it to memory.
        peak = tf.reduce_max(products + xla.barrier(bias)[0], -1)
        (odds,) = xla.barrier(tf.exp(products + bias - peak[:, None]))
        total = tf.reduce_sum(odds, -1)

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            errors, share = tf.tensor_scatter_nd_sub(odds, targets, total), (upstream / total)[:, None]
            of_table, of_bias = (tf.matmul(errors, x, transpose_a=True) for x in (share * states, share))
            return share * tf.matmul(errors, table), of_table, of_bias[:, 0]

        return peak + tf.math.log(total) - tf.gather_nd(products, targets) - tf.gather(bias, labels), gradient

    return loss(states, table, bias)


def _column_products(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The transpose of `a` times `b`.

    XLA's fast CPU kernels take no transposed left operand, so the narrower one is transposed in memory.
    """
    if a.shape[-1] > _WIDEST_TO_TRANSPOSE:
        return tf.matmul(a, b, transpose_a=True)
    if a.shape[-1] > b.shape[-1]:
        return tf.linalg.matrix_transpose(*xla.barrier(_column_products(b, a)))
    # The inner barrier makes XLA read `a`, which the forward pass has written, and not compute it again.
    return tf.matmul(*xla.barrier(tf.linalg.matrix_transpose(*xla.barrier(a))), b)
