"""The learning-rate schedules of NVIDIA's recipe: a linear warm-up, then a polynomial decay to 0."""

import dataclasses

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Schedule:
    peak: float
    num_train_steps: int
    num_warmup_steps: int
    power: float = 1.0
    # Adam's decay starts at the peak when the warm-up ends. LAMB's has been running since step 0.
    decay_from_step_zero: bool = False

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        """The float32 rate of the update that starts at the zero-based `step`."""
        step = tf.cast(step, tf.float64)
        decay_steps = self.num_train_steps - (0 if self.decay_from_step_zero else self.num_warmup_steps)
        remaining = tf.maximum(self.num_train_steps - step, 0) / max(decay_steps, 1)
        warming = step / max(self.num_warmup_steps, 1)
        return tf.cast(
            self.peak * tf.where(step < self.num_warmup_steps, warming, remaining**self.power), tf.float32
        )
