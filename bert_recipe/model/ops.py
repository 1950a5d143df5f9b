"""The model's arithmetic. Sums and normalisations run in float32 whatever the type of their inputs."""

import math
from collections.abc import Callable

import tensorflow as tf

from bert_recipe.model import xla

Gradient = Callable[[tf.Tensor], object]

_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@tf.custom_gradient
def _gelu(values: tf.Tensor) -> tuple[tf.Tensor, Gradient]:
    """Only the input is kept for the backward pass, where differentiating the formula keeps three more."""

    def gate(x: tf.Tensor) -> tf.Tensor:
        return 0.5 + 0.5 * tf.tanh(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        # A zero that XLA cannot see through stops it from keeping the forward pass's gate after all.
        x = tf.cast(values, tf.float32) + xla.barrier(tf.zeros(()))[0]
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
