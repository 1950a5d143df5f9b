"""Finds updates whose gradient norm is far above the recent ones."""

import tensorflow as tf

HISTORY = 128
FEWEST_TO_JUDGE = 32
MOST_IN_A_ROW = 3  # A longer rise is a lasting shift, which becomes the new normal.
_DEVIATIONS = 6
_LEAST_FACTOR = 2  # A large batch's norm is so steady that six deviations would be a few percent.


class SpikeGuard(tf.Module):
    """Keeps the norms of the last updates. Those of skipped batches are left out, so none hides the next."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = tf.Variable(tf.zeros(HISTORY), trainable=False, name="spikes/norms")
        self.count = tf.Variable(0, dtype=tf.int64, trainable=False, name="spikes/count")
        self.in_a_row = tf.Variable(0, dtype=tf.int64, trainable=False, name="spikes/in_a_row")

    def is_spike(self, norm: tf.Tensor) -> tf.Tensor:
        is_kept = tf.cast(tf.range(HISTORY, dtype=tf.int64) < self.count, tf.float32)
        shares = is_kept / tf.maximum(tf.reduce_sum(is_kept), 1)
        mean = tf.reduce_sum(shares * self.norms)
        deviation = tf.sqrt(tf.reduce_sum(shares * tf.square(self.norms - mean)))
        limit = tf.maximum(mean + _DEVIATIONS * deviation, _LEAST_FACTOR * mean)
        return (norm > limit) & (self.count >= FEWEST_TO_JUDGE) & (self.in_a_row < MOST_IN_A_ROW)

    def update(self, norm: tf.Tensor, is_applied: tf.Tensor, is_spike: tf.Tensor) -> None:
        zero = tf.zeros((), tf.int64)
        count = tf.where(is_applied & (self.in_a_row >= MOST_IN_A_ROW), zero, self.count)
        is_replaced = is_applied & tf.equal(tf.range(HISTORY, dtype=tf.int64), count % HISTORY)
        self.norms.assign(tf.where(is_replaced, norm, self.norms))
        self.count.assign(count + tf.cast(is_applied, tf.int64))
        self.in_a_row.assign(tf.where(is_applied, zero, self.in_a_row + tf.cast(is_spike, tf.int64)))
