"""The model's arithmetic. Sums and normalisations run in float32 whatever the type of their inputs.

Several gradients are written by hand, in the forms that XLA has fast code for.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier

Gradient = Callable[[tf.Tensor], object]

_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_WIDEST_TO_TRANSPOSE = 8192  # Transposing a gradient as wide as the vocabulary costs more than it saves.


# These two functions use TensorFlow's private interface. Check them when its version changes.
def is_tracing_for_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def barrier(values: tf.Tensor) -> tf.Tensor:
    """Keeps XLA from fusing the code that makes `values` with the code that uses them."""
    return xla_optimization_barrier([values])[0] if is_tracing_for_xla() else values


def size_of(tensor: tf.Tensor, axis: int) -> Any:
    """A number if it is known while tracing, else a tensor."""
    return tensor.shape[axis] or tf.shape(tensor)[axis]


def transposed(matrices: tf.Tensor) -> tf.Tensor:
    """Transposes in memory, because XLA's fast CPU kernels take no transposed left operand."""
    # The inner barrier makes XLA read the matrices, and not compute them again. The outer one is on a flat
    # tensor, or XLA would give it the old layout and copy it once more.
    flipped = tf.linalg.matrix_transpose(barrier(matrices))
    return tf.reshape(barrier(tf.reshape(flipped, [-1])), tf.shape(flipped))


@tf.custom_gradient
def _gelu(values: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
    """The backward pass needs only the input. The automatic gradient would keep three more tensors."""

    def gate(x: tf.Tensor) -> tf.Tensor:
        return 0.5 + 0.5 * tf.tanh(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        # Without this hidden zero, XLA would see the same gate twice, and store it from the forward pass.
        x = tf.cast(values, tf.float32) + barrier(tf.zeros(()))
        open_share, slope = gate(x), _GELU_LINEAR + 3 * _GELU_CUBIC * x * x
        derivative = open_share * (1 + 2 * (1 - open_share) * x * slope)
        return tf.cast(tf.cast(upstream, tf.float32) * derivative, values.dtype)

    x = tf.cast(values, tf.float32)
    return tf.cast(x * gate(x), values.dtype), gradient


def activate(values: tf.Tensor, name: str) -> tf.Tensor:
    if name == "gelu":
        return _gelu(values)
    x = tf.cast(values, tf.float32)
    if name == "gelu_erf":
        x = 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5)))
    else:
        x = {"relu": tf.nn.relu, "tanh": tf.tanh, "linear": tf.identity}[name](x)
    return tf.cast(x, values.dtype)


def normalize(values: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Zero mean and unit variance along the last axis."""

    def mean(rows: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(rows, -1, keepdims=True)

    @tf.custom_gradient
    def normalized(values: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
        centered = values - mean(values)
        scale = tf.math.rsqrt(mean(centered * centered) + epsilon)
        unit = centered * scale
        return unit, lambda upstream: scale * (upstream - mean(upstream) - unit * mean(upstream * unit))

    return normalized(values)


def _take(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    taken = tf.gather(values, tf.maximum(indices, 0))
    return tf.where(indices[:, None] >= 0, taken, tf.zeros((), values.dtype))


def rearrange(values: tf.Tensor, sources: tf.Tensor, destinations: tf.Tensor) -> tf.Tensor:
    """Moves the rows of a matrix: `sources` has the old place of each new row, `destinations` the reverse.

    A negative source gives zeros. No row is used twice, so the gradient is a gather and not a scatter.
    """

    @tf.custom_gradient
    def move(rows: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
        return _take(rows, sources), lambda upstream: _take(upstream, destinations)

    return move(values)


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The float32 loss of each row of `logits`."""

    @tf.custom_gradient
    def loss(logits: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
        scores = tf.cast(logits, tf.float32)
        log_total = tf.reduce_logsumexp(scores, -1)

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            probabilities = tf.exp(scores - log_total[:, None])
            is_label = tf.equal(tf.range(tf.shape(scores)[1]), labels[:, None])
            errors = tf.where(is_label, probabilities - 1, probabilities)
            return tf.cast(errors * upstream[:, None], logits.dtype)

        return log_total - tf.cast(tf.gather(logits, labels, batch_dims=1), tf.float32), gradient

    return loss(logits)


def cpu_matmul(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """Multiplies half-precision operands in float32, and rounds the product back.

    That is what a tensor core computes, and the only fast way without one.
    """

    @tf.custom_gradient
    def product(a: tf.Tensor, b: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            of_b = _column_products(upstream, a) if transpose_b else _column_products(a, upstream)
            return tf.matmul(upstream, b, transpose_b=not transpose_b), of_b

        return tf.matmul(a, b, transpose_b=transpose_b), gradient

    wide = tf.cast(a, tf.float32), tf.cast(b, tf.float32)
    result = product(*wide) if is_tracing_for_xla() else tf.matmul(*wide, transpose_b=transpose_b)
    return tf.cast(result, a.dtype)


def projected_cross_entropy(
    states: tf.Tensor, table: tf.Tensor, bias: tf.Tensor, labels: tf.Tensor
) -> tf.Tensor:
    """`cross_entropy(states @ table.T + bias, labels)` in float32, with two fewer passes over the logits.

    The exponentials are never divided by their sum. The backward pass divides the smaller matrices instead.
    """
    targets = tf.stack([tf.range(tf.shape(labels)[0]), labels], 1)

    @tf.custom_gradient
    def loss(states: tf.Tensor, table: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
        products = tf.matmul(states, table, transpose_b=True)
        # Without the barrier, XLA would see the same sum twice, and write it to memory.
        peak = tf.reduce_max(products + barrier(bias), -1)
        odds = barrier(tf.exp(products + bias - peak[:, None]))
        total = tf.reduce_sum(odds, -1)

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            errors, share = tf.tensor_scatter_nd_sub(odds, targets, total), (upstream / total)[:, None]
            of_table, of_bias = (tf.matmul(errors, x, transpose_a=True) for x in (share * states, share))
            return share * tf.matmul(errors, table), of_table, of_bias[:, 0]

        return peak + tf.math.log(total) - tf.gather_nd(products, targets) - tf.gather(bias, labels), gradient

    return loss(states, table, bias)


def _column_products(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The transpose of `a` times `b`. The narrower one is transposed in memory."""
    if a.shape[-1] > _WIDEST_TO_TRANSPOSE:
        return tf.matmul(a, b, transpose_a=True)
    if a.shape[-1] > b.shape[-1]:
        return tf.linalg.matrix_transpose(barrier(_column_products(b, a)))
    return tf.matmul(transposed(a), b)
