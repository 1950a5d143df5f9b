"""The update rules: Adam with decoupled weight decay, and LAMB, which adds a trust ratio to it."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from bert_recipe.errors import UserError
from bert_recipe.optim.parameter import Parameter, Slots, as_tf_variable

NO_DECAY = ("LayerNorm", "layer_norm", "bias")
LearningRate = float | Callable[[tf.Tensor], tf.Tensor]


class Scalars(NamedTuple):
    rate: tf.Tensor
    m_correction: tf.Tensor
    v_correction: tf.Tensor


def norm(values: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_sum(tf.square(values)))


def _patterns(option: str, patterns: Iterable[str] | None) -> Callable[[str], bool]:
    try:
        compiled = [
            re.compile(text) for text in ([patterns] if isinstance(patterns, str) else patterns or ())
        ]
    except re.error as error:
        raise UserError(f"{option}: {error.pattern!r} is not a regular expression ({error.msg}).") from None
    return lambda name: any(pattern.search(name) for pattern in compiled)


class AdamWeightDecayOptimizer(tf.Module):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019). The defaults are the original's.

    `learning_rate` is a number, or a function of the zero-based step. Exclusions are regular expressions,
    searched for in a variable's name.
    """

    _CORRECTS_BIAS: ClassVar[bool] = False

    def __init__(
        self,
        learning_rate: LearningRate,
        weight_decay_rate: float = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        exclude_from_weight_decay: Iterable[str] | None = NO_DECAY,
        *,
        bias_correction: bool | None = None,
    ) -> None:
        super().__init__()
        if not (0 <= beta_1 < 1 and 0 <= beta_2 < 1):
            raise UserError(f"beta_1 and beta_2 must be from 0 to below 1, not {beta_1:g} and {beta_2:g}.")
        if epsilon <= 0:
            raise UserError(f"epsilon must be above 0, not {epsilon:g}: a zero gradient would divide by it.")
        self.learning_rate = learning_rate
        self.weight_decay_rate = weight_decay_rate
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.bias_correction = self._CORRECTS_BIAS if bias_correction is None else bias_correction
        self._skips_decay = _patterns("exclude_from_weight_decay", exclude_from_weight_decay)
        self.parameters: list[Parameter] = []
        self._own_step: tf.Variable | None = None

    def decays(self, name: str) -> bool:
        return self.weight_decay_rate != 0 and not self._skips_decay(name)

    def adapts(self, name: str) -> bool:
        return False

    def rate_at(self, step: tf.Tensor) -> tf.Tensor:
        rate = self.learning_rate
        return tf.cast(rate(step) if callable(rate) else rate, tf.float32)

    def track(self, variables: Sequence[Any]) -> list[Parameter]:
        """Each variable's state, which is made the first time it is asked for."""
        known = {id(parameter.variable): parameter for parameter in self.parameters}
        for variable in variables:
            if id(as_tf_variable(variable)) not in known:
                with tf.init_scope():
                    self.parameters.append(Parameter(variable))
                known[id(as_tf_variable(variable))] = self.parameters[-1]
        return [known[id(as_tf_variable(variable))] for variable in variables]

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: tf.Variable | None = None
    ) -> tf.Tensor:
        """One plain update, for use without `create_optimizer`: no clipping, no scaling and no guard.

        The step is read from `global_step`, which the caller advances. Without it, the optimizer counts.
        """
        pairs = [(gradient, variable) for gradient, variable in grads_and_vars if gradient is not None]
        parameters = self.track([variable for _, variable in pairs])
        if global_step is None and self._own_step is None:
            with tf.init_scope():
                self._own_step = tf.Variable(0, dtype=tf.int64, trainable=False, name="optimizer_step")

        def apply() -> tf.Tensor:
            step = self._own_step.assign_add(1) - 1 if global_step is None else tf.identity(global_step)  # type: ignore[union-attr]
            scalars = self.scalars_at(step)
            for (gradient, _), parameter in zip(pairs, parameters, strict=True):
                self.update(
                    self.slots(parameter), tf.convert_to_tensor(tf.cast(gradient, parameter.m.dtype)), scalars
                )
            return step

        # In a `tf.compat.v1` graph, only a function runs its assignments without being told to.
        return apply() if tf.executing_eagerly() else tf.function(apply, autograph=False)()

    def slots(self, parameter: Parameter) -> Slots:
        return parameter.slots(decays=self.decays(parameter.path), adapts=self.adapts(parameter.path))

    def scalars_at(self, step: tf.Tensor) -> Scalars:
        """What all tensors share in the update that starts at the zero-based `step`."""
        return Scalars(
            self.rate_at(step), self._correction(self.beta_1, step), self._correction(self.beta_2, step)
        )

    def update(
        self, slots: Slots, gradient: tf.Tensor, scalars: Scalars, present: tf.Tensor | bool = True
    ) -> None:
        """Updates one tensor and its moments, if its gradient is `present`."""
        weight = slots.master.read_value()
        if slots.half is not None:
            # A value that was loaded or broadcast into the model since the last update overrules the master.
            is_current = tf.equal(tf.cast(weight, slots.half.dtype), slots.half)
            weight = tf.where(is_current, weight, tf.cast(slots.half, weight.dtype))
        rate, m_correction, v_correction = (tf.cast(scalar, weight.dtype) for scalar in scalars)
        m = tf.where(present, self.beta_1 * slots.m + (1 - self.beta_1) * gradient, slots.m)
        v = tf.where(present, self.beta_2 * slots.v + (1 - self.beta_2) * tf.square(gradient), slots.v)
        direction = m * m_correction / (tf.sqrt(v * v_correction) + self.epsilon)
        if slots.decays:
            direction += self.weight_decay_rate * weight
        if slots.adapts:
            rate *= self._trust_ratio(weight, direction)
        weight -= tf.where(present, rate, 0) * direction

        for variable, value in ((slots.master, weight), (slots.half, weight), (slots.m, m), (slots.v, v)):
            if variable is not None:
                variable.assign(tf.cast(value, variable.dtype), read_value=False)

    def _correction(self, beta: float, step: tf.Tensor) -> tf.Tensor:
        if not self.bias_correction:
            return tf.ones(())
        return tf.cast(1 / (1 - tf.constant(beta, tf.float64) ** tf.cast(step + 1, tf.float64)), tf.float32)

    def _trust_ratio(self, weight: tf.Tensor, direction: tf.Tensor) -> tf.Tensor | float:
        return 1.0


class LAMBOptimizer(AdamWeightDecayOptimizer):
    """LAMB (You et al., 2020): each tensor's Adam step is scaled to the size of that tensor.

    The original adapts every tensor. The paper's code and MLPerf exempt those without decay, which
    `exclude_from_layer_adaptation` does here. The bounds clamp the weight's norm in the ratio.
    """

    _CORRECTS_BIAS = True

    def __init__(
        self,
        *arguments: Any,
        exclude_from_layer_adaptation: Iterable[str] | None = None,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self.lower_bound = 0.0 if lower_bound is None else lower_bound
        self.upper_bound = math.inf if upper_bound is None else upper_bound
        if not 0 <= self.lower_bound <= self.upper_bound:
            raise UserError(f"lower_bound ({lower_bound}) must be from 0 to upper_bound ({upper_bound}).")
        self._skips_adaptation = _patterns("exclude_from_layer_adaptation", exclude_from_layer_adaptation)

    def adapts(self, name: str) -> bool:
        return not self._skips_adaptation(name)

    def _trust_ratio(self, weight: tf.Tensor, direction: tf.Tensor) -> tf.Tensor | float:
        weight_norm = tf.clip_by_value(norm(weight), self.lower_bound, self.upper_bound)
        direction_norm = norm(direction)
        return tf.where((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1)
