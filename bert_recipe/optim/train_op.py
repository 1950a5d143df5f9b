"""One update: accumulate, sum over the ranks, vote on finiteness, clip, apply."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.optim.loss_scale import DynamicLossScale
from bert_recipe.optim.reduction import GradientSum
from bert_recipe.optim.rule import Parameter, Rule, Scalars
from bert_recipe.optim.spikes import SpikeGuard
from bert_recipe.optim.window import FusedPasses, Gradients, Window


class StepResult(NamedTuple):
    loss: tf.Tensor  # Of this micro-batch on this rank, unscaled.
    updated: tf.Tensor
    extras: Any = None


class UpdateResult(NamedTuple):
    updated: tf.Tensor
    grad_norm: tf.Tensor  # Unscaled, and before clipping by it.
    learning_rate: tf.Tensor


class Findings(NamedTuple):
    """What a rank finds in a window's gradients, once they are summed over the ranks."""

    # The verdict, then a 1 for each parameter without a gradient. The minimum over the ranks decides.
    ballot: tf.Tensor
    grad_norm: tf.Tensor
    scalars: Scalars


# Verdicts, from the worst.
NOT_FINITE, SPIKE, SOUND = range(3)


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
    skip_spikes: bool = False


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
        self.spikes = SpikeGuard() if options.skip_spikes else None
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
        self._window = Window(parameters)
        is_scaled = loss_scale.multiplier > 1
        self._sum = GradientSum(
            world, options.wire_dtype, loss_is_scaled=is_scaled, jit_compile=compile_update
        )
        self._backward = _function(self._differentiate, True) if compile_loss else self._differentiate
        self._backward_and_add = _function(self._add_locally, True) if compile_loss else self._add_locally
        self._add = _function(self._sum_and_add)
        self._close = _function(self._close_window)
        self._discard = _function(self._discard_window)
        self.concludes_in_one_program = self._passes.is_one_program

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

    def settle(self) -> Findings:
        """The first half of `apply`, for a caller that holds the vote itself, along with other news."""
        sums = self._window.sums
        if self._replicas > 1 and not self.reduces_each_micro_batch:
            self._sum.in_place(sums)
        squared_norm = self._passes.squared_norm(sums, self._unscaling())
        if not self._options.replicated:
            squared_norm = self._world.sum(squared_norm, "squared_norm")
        norm = tf.sqrt(squared_norm)
        verdict = tf.where(self.spikes.is_spike(norm), SPIKE, SOUND) if self.spikes else SOUND
        verdict = tf.where(tf.math.is_finite(norm), verdict, NOT_FINITE)
        ballot = tf.concat([[verdict], tf.cast(self._window.untouched, tf.int32)], 0)
        return Findings(ballot, norm, self.optimizer.scalars_at(tf.identity(self.global_step)))

    def conclude(self, findings: Findings) -> None:
        """The second half, given the ballot that the ranks agree on. A skip runs the same program."""
        verdict, norm, sums = findings.ballot[0], findings.grad_norm, self._window.sums
        clip_norm, unscaling = self._options.clip_norm, self._unscaling()
        clipping = clip_norm / tf.maximum(norm, clip_norm) if clip_norm else tf.ones(())
        slots = self._passes.slots(sums, unscaling, clipping)
        # No state changes before the last collective has ended, so a lost rank leaves no update half done.
        with tf.control_dependencies([one.prepared for one in slots if one.prepared is not None]):
            verdict = tf.identity(verdict)
        is_applied = tf.equal(verdict, SOUND)
        present = is_applied & tf.equal(findings.ballot[1:], 0)
        self._passes.update(slots, sums, unscaling, clipping, findings.scalars, present)
        self._window.restart_count()
        self.global_step.assign_add(tf.cast(is_applied, self.global_step.dtype))
        self.skipped_updates.assign_add(tf.cast(~is_applied, tf.int64))
        self.loss_scale.update(tf.not_equal(verdict, NOT_FINITE))
        if self.spikes:
            self.spikes.update(norm, is_applied, tf.equal(verdict, SPIKE))

    def clear(self) -> None:
        """Empties the window on this rank."""
        for total in self._window.sums:
            total.assign(tf.zeros(total.shape, total.dtype), read_value=False)
        self._window.restart_count()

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
        self._window.add(gradients, weight)
        self._window.count(missing)
        return loss, extras

    def _sum_and_add(self, gradients: Gradients, weight: tf.Tensor, missing: tf.Tensor) -> None:
        if self.reduces_each_micro_batch:
            # Only the division by ranks comes before the wire. The one by steps could underflow float16.
            steps = self._options.num_accumulation_steps
            self._sum.add_to(self._window.sums, gradients, weight * steps, 1 / steps)
        else:
            self._window.add(gradients, weight)
        self._window.count(missing)

    def _unscaling(self) -> tf.Tensor:
        return self._options.rescale_grad / self.loss_scale()

    def _vote(self) -> Findings:
        findings = self.settle()
        ballot = findings.ballot
        if self._options.replicated:
            return findings._replace(ballot=self._world.minimum(ballot, "vote"))
        return findings._replace(ballot=tf.concat([self._world.minimum(ballot[:1], "vote"), ballot[1:]], 0))

    def _close_window(self) -> UpdateResult:
        self.conclude(findings := self._vote())
        return UpdateResult(tf.equal(findings.ballot[0], SOUND), findings.grad_norm, findings.scalars.rate)

    def _discard_window(self) -> tf.Tensor:
        finite = tf.not_equal(self._vote().ballot[0], NOT_FINITE)
        self.clear()
        return finite
