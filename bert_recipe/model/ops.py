"""The model's arithmetic. Sums and normalisations run in float32 whatever the type of their inputs."""

import math
from collections.abc import Callable

import tensorflow as tf

Gradient = Callable[[tf.Tensor], object]


def matmul(a: tf.Tensor, b: tf.Tensor, *, widen: bool, transpose_b: bool = False) -> tf.Tensor:
    """With `widen`, half-precision operands go through float32 units, and the product is rounded back.

    That is what a tensor core computes, and the only fast way on a CPU.
    """
    if not widen:
        return tf.matmul(a, b, transpose_b=transpose_b)
    return tf.cast(
        tf.matmul(tf.cast(a, tf.float32), tf.cast(b, tf.float32), transpose_b=transpose_b), a.dtype
    )


def activate(values: tf.Tensor, name: str) -> tf.Tensor:
    x = tf.cast(values, tf.float32)
    if name == "gelu":
        x = 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    elif name == "gelu_erf":
        x = 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5)))
    else:
        x = {"relu": tf.nn.relu, "tanh": tf.tanh, "linear": tf.identity}[name](x)
    return tf.cast(x, values.dtype)


def normalize(values: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Zero mean and unit variance along the last axis."""
    centered = values - tf.reduce_mean(values, -1, keepdims=True)
    return centered * tf.math.rsqrt(tf.reduce_mean(centered * centered, -1, keepdims=True) + epsilon)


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
