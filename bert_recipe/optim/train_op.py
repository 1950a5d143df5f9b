"""One update: accumulate, sum over the ranks, vote on finiteness, clip, apply."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.optim.loss_scale import DynamicLossScale
from bert_recipe.optim.reduction import GradientSum
from bert_recipe.optim.rule import Parameter, Rule
from bert_recipe.optim.window import FusedPasses, Gradients, Window, times


class StepResult(NamedTuple):
    loss: tf.Tensor  # Of this micro-batch on this rank, unscaled.
    updated: tf.Tensor
    extras: Any = None


class UpdateResult(NamedTuple):
    updated: tf.Tensor
    grad_norm: tf.Tensor  # Unscaled, and before clipping by it.
    learning_rate: tf.Tensor


@dataclasses.dataclass(frozen=True)
class UpdateOptions:
    """See `create_optimizer`."""

    num_accumulation_steps: int
    allreduce_post_accumulation: bool
    wire_dtype: tf.DType
    rescale_grad: float
    clip_gradient: float | None
    clip_norm: float | None
    aggregate_num: int | None
    replicated: bool
    jit_compile: bool | None


def _function(body: Callable[..., Any], jit_compile: bool = False) -> Any:
    return tf.function(body, jit_compile=jit_compile, autograph=False)


class TrainOp(tf.Module):
    """Made by `create_optimizer`. Call it with each micro-batch, or use `accumulate` and `apply`.

    Every rank must make the same calls. Between updates, it can be saved in a `tf.train.Checkpoint`.
    """

    def __init__(
        self,
        loss: Callable[..., Any] | None,
        variables: Sequence[Any],
        optimizer: Rule,
        loss_scale: DynamicLossScale,
        global_step: tf.Variable,
        world: World,
        options: UpdateOptions,
    ) -> None:
        super().__init__()
        self.optimizer = optimizer
        self.loss_scale = loss_scale
        self.global_step = global_step
        self.skipped_updates = tf.Variable(0, dtype=tf.int64, trainable=False, name="skipped_updates")
        self.wire_dtype = options.wire_dtype
        self._loss: Any = loss
        self._world = world
        self._options = options

        self._replicas = world.size if options.replicated else 1
        self.reduces_each_micro_batch = self._replicas > 1 and not options.allreduce_post_accumulation
        compile_loss, compile_update = options.jit_compile is True, options.jit_compile is not False
        parameters = optimizer.track(variables)
        self._passes = FusedPasses(
            optimizer,
            options.clip_gradient,
            options.aggregate_num,
            compile_update,
            world if options.replicated else World(),
        )
        self._window = Window(parameters, self._passes)
        is_scaled = loss_scale.multiplier > 1
        self._sum = GradientSum(
            world, options.wire_dtype, loss_is_scaled=is_scaled, jit_compile=compile_update
        )
        self._backward = _function(self._differentiate, True) if compile_loss else self._differentiate
        self._backward_and_add = _function(self._add_locally, True) if compile_loss else self._add_locally
        self._add = _function(self._sum_and_add)
        self._close = _function(self._close_window)
        self._discard = _function(self._discard_window)

    @property
    def parameters(self) -> list[Parameter]:
        return self.optimizer.parameters

    def __call__(self, *batch: Any) -> StepResult:
        """One micro-batch. Every `num_accumulation_steps`th call also closes the window."""
        result = self.accumulate(*batch)
        return result._replace(updated=self.apply_if_due())

    def accumulate(self, *batch: Any, weight: tf.Tensor | float | None = None) -> StepResult:
        """Adds the gradient of `loss(*batch)` to the window.

        `weight` is this micro-batch's share of the global batch, over all ranks. By default shares are equal.
        """
        weight = tf.cast(self.nominal_weight if weight is None else weight, tf.float32)
        if self.reduces_each_micro_batch:
            loss, extras, gradients, missing = self._backward(batch)
            self._add(gradients, weight, missing)
        else:
            loss, extras = self._backward_and_add(batch, weight)
        return StepResult(loss, tf.constant(False), extras)

    def accumulate_gradients(self, gradients: Sequence[Any]) -> None:
        """`accumulate` for gradients that the caller took of `loss * loss_scale()`, one for each variable."""
        dense, missing = self._densify(gradients)
        self._add(dense, tf.constant(self.nominal_weight), missing)

    def apply(self) -> UpdateResult:
        """Closes the window: updates if every rank finds the gradients finite, and otherwise skips."""
        return self._close()

    def trace_apply(self) -> None:
        """Builds the graph of `apply` now, and not in its first call. It changes no state."""
        self._close.get_concrete_function()

    def apply_if_due(self) -> tf.Tensor:
        due = self._window.micro_batches >= self._options.num_accumulation_steps
        return tf.cond(due, lambda: self.apply().updated, lambda: tf.constant(False))

    def discard(self) -> tf.Tensor:
        """Empties the window without updating. Returns whether its gradients were finite on every rank."""
        return self._discard()

    def copy_masters_to_model(self) -> None:
        """Brings half-precision variables in line with masters that were assigned from outside."""
        for parameter in self.parameters:
            if parameter.master is not parameter.variable:
                parameter.variable.assign(tf.cast(parameter.master, parameter.variable.dtype))

    @property
    def nominal_weight(self) -> float:
        """A micro-batch's share of the global batch when all shares are equal."""
        return 1 / (self._options.num_accumulation_steps * self._replicas)

    def _differentiate(self, batch: Sequence[Any]) -> tuple[tf.Tensor, Any, Gradients, tf.Tensor]:
        variables = [parameter.variable for parameter in self.parameters]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            result = self._loss(*batch)
            loss, extras = result if isinstance(result, tuple) else (result, None)
            if loss.shape.rank not in (0, None):
                raise UserError(f"The loss must be a scalar mean, but its shape is {loss.shape}.")
            scaled = tf.cast(loss, tf.float32) * self.loss_scale()
        return loss, extras, *self._densify(tape.gradient(scaled, variables))

    def _densify(self, gradients: Sequence[Any]) -> tuple[Gradients, tf.Tensor]:
        if all(gradient is None for gradient in gradients):
            raise UserError("The loss depends on none of the variables.")
        dense = []
        for gradient, total in zip(gradients, self._window.sums, strict=True):
            # A sparse gradient is widened before its repeated rows are added up.
            widened = (
                tf.zeros(total.shape, total.dtype) if gradient is None else tf.cast(gradient, total.dtype)
            )
            dense.append(tf.ensure_shape(tf.convert_to_tensor(widened), total.shape))
        return dense, tf.constant([gradient is None for gradient in gradients])

    def _add_locally(self, batch: Sequence[Any], weight: tf.Tensor) -> tuple[tf.Tensor, Any]:
        loss, extras, gradients, missing = self._differentiate(batch)
        self._window.add(gradients, weight, missing)
        return loss, extras

    def _sum_and_add(self, gradients: Gradients, weight: tf.Tensor, missing: tf.Tensor) -> None:
        if self.reduces_each_micro_batch:
            # Only the division by ranks comes before the wire. The one by steps could underflow float16.
            steps = self._options.num_accumulation_steps
            gradients = self._sum(times(gradients, weight * steps))
            weight = tf.constant(1 / steps)
        self._window.add(gradients, weight, missing)

    def _settle(self) -> tuple[Gradients, tf.Tensor, tf.Tensor, tf.Tensor]:
        """The global batch's scaled gradients, their true norm, if all are finite, and which exist."""
        gradients = [total.read_value() for total in self._window.sums]
        if self._replicas > 1 and not self.reduces_each_micro_batch:
            gradients = self._sum(gradients)
        squared_norm = self._passes.squared_norm(gradients, self._unscaling())
        ballot = tf.cast(tf.concat([[tf.math.is_finite(squared_norm)], self._window.untouched], 0), tf.int32)
        if self._options.replicated:
            ballot = self._world.minimum(ballot, "vote")
        else:
            ballot = tf.concat([self._world.minimum(ballot[:1], "vote"), ballot[1:]], 0)
            squared_norm = self._world.sum(squared_norm, "squared_norm")
        return gradients, tf.sqrt(squared_norm), tf.equal(ballot[0], 1), tf.equal(ballot[1:], 0)

    def _unscaling(self) -> tf.Tensor:
        return self._options.rescale_grad / self.loss_scale()

    def _close_window(self) -> UpdateResult:
        gradients, grad_norm, finite, present = self._settle()
        clip_norm = self._options.clip_norm
        clipping = clip_norm / tf.maximum(grad_norm, clip_norm) if clip_norm else tf.ones(())
        scalars, unscaling = self.optimizer.scalars_at(tf.identity(self.global_step)), self._unscaling()
        tf.cond(
            finite,
            lambda: self._passes.update(gradients, unscaling, clipping, scalars, present),
            lambda: None,
        )

        self.global_step.assign_add(tf.cast(finite, self.global_step.dtype))
        self.skipped_updates.assign_add(tf.cast(~finite, tf.int64))
        self.loss_scale.update(finite)
        # Once the update has let go of the sums, they can be cleared in place.
        with tf.control_dependencies([self.parameters[-1].master.read_value()]):
            self._window.clear()
        return UpdateResult(finite, grad_norm, scalars.rate)

    def _discard_window(self) -> tf.Tensor:
        finite = self._settle()[2]
        with tf.control_dependencies([finite]):
            self._window.clear()
        return finite
