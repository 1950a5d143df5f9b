"""One global batch through `create_optimizer`, weighted so that the layout does not matter."""

import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from bert_recipe.data.batch import Batch, weightless
from bert_recipe.distributed import watchdog
from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.model.dropout import dropout_key
from bert_recipe.optim import TrainOp, create_optimizer
from bert_recipe.training import heap
from bert_recipe.training.config import TrainingConfig
from bert_recipe.training.consensus import Consensus
from bert_recipe.training.plan import Plan
from bert_recipe.training.reporter import Update
from bert_recipe.training.shares import Share, Shares
from bert_recipe.training.state import Position
from bert_recipe.training.task import Task

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_VOTES = 0.5  # How soon a request to stop is seen inside a long window.


def build_train_op(task: Task, config: TrainingConfig, plan: Plan, world: World) -> TrainOp:
    def loss(batch: Batch, key: tf.Tensor, positions: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        shares = batch._replace(
            position_weights=batch.position_weights / tf.maximum(positions, 1.0),
            example_weights=batch.example_weights / plan.global_batch_size,
        )
        terms = task.losses(shares, key)
        # Backpropagated at the size of a micro-batch's mean, as a share of the global batch would underflow
        # float16. The accumulator divides by the same number again, in float32.
        return tf.add_n(list(terms.values())) * (plan.ranks * plan.accumulation), terms

    options = dict(config.optimizer_options)
    if not options.get("aggregate_num") and not tf.config.get_visible_devices("GPU"):
        # A CPU has no kernel launches to save, and one program for each shape compiles far sooner.
        options["aggregate_num"] = 1
    return create_optimizer(
        loss,
        plan.learning_rate,
        plan.steps,
        plan.warmup_steps,
        hvd=world.hvd,
        manual_fp16=config.precision == "manual_fp16",
        use_fp16=config.precision == "fp16",
        num_accumulation_steps=plan.accumulation,
        optimizer_type=config.optimizer_type,
        variables=task.model.trainable_variables,
        jit_compile=config.use_xla,
        **options,
    )


def _of_any_length(array: np.ndarray) -> tf.TensorSpec:
    return tf.TensorSpec([None, *array.shape[1:]] if array.ndim else [], array.dtype)


class Stepper:
    def __init__(
        self, train_op: TrainOp, shares: Shares, consensus: Consensus, config: TrainingConfig
    ) -> None:
        self._train_op = train_op
        self._shares = shares
        self._consensus = consensus
        self._world = consensus.world
        self._seed = config.seed
        self._traced: Any = None
        self._trimmer = None if tf.config.get_visible_devices("GPU") else heap.Trimmer()
        self._seconds_per_micro_batch = _SECONDS_BETWEEN_VOTES

    def step(self, position: Position) -> Update:
        """Applies or skips the global batch at `position`. Raises `Stopped` with the weights untouched."""
        started, waited = time.perf_counter(), self._shares.seconds_waited
        share, counts = self._draw(position)
        positions, rounds = sum(counts["positions"]), max(counts["micro_batches"])
        micro_batches = list(share.micro_batches)
        if self._train_op.reduces_each_micro_batch:
            micro_batches += [weightless(micro_batches[-1])] * (rounds - len(micro_batches))
        vote_every = max(1, int(_SECONDS_BETWEEN_VOTES / max(counts["seconds"])))

        terms = []
        for number in range(rounds):
            if number and number % vote_every == 0:
                self._consensus.exchange()
            if number < len(micro_batches):
                key = dropout_key(self._seed, position.batches_drawn, number, self._world.rank)
                terms.append(self._accumulate(micro_batches[number], key, positions))
                watchdog.beat()
        result = self._train_op.apply()

        local = tf.stack([tf.add_n([term[name] for term in terms]) for name in terms[0]])
        losses = self._world.gather(local.numpy()[None]).sum(0, np.float64).tolist()
        seconds = time.perf_counter() - started
        self._seconds_per_micro_batch = seconds / rounds
        return Update(
            step=int(self._train_op.global_step),
            applied=bool(result.updated),
            losses=dict(zip(terms[0], losses, strict=True)),
            grad_norm=float(result.grad_norm),
            learning_rate=float(result.learning_rate),
            loss_scale=float(self._train_op.loss_scale),
            skipped_updates=int(self._train_op.skipped_updates),
            tokens=sum(counts["tokens"]),
            seconds=seconds,
            seconds_waited=self._shares.seconds_waited - waited,
        )

    def calibrate(self, position: Position, accumulation: int) -> None:
        """Lowers the loss scale until one micro-batch is finite on every rank. Uses up no data."""
        scale = self._train_op.loss_scale
        while scale.can_shrink():
            share, counts = self._draw(position)
            key = dropout_key(self._seed, position.batches_drawn, 0, self._world.rank)
            # Counted as often as a window has micro-batches, to be as large on the wire as a window is.
            repeats = 1 if self._train_op.reduces_each_micro_batch else accumulation
            self._accumulate(share.micro_batches[0], key, sum(counts["positions"]), repeats)
            if self._train_op.discard():
                return
            too_large = float(scale)
            scale.shrink()
            logger.info(
                "Skipped a trial at loss scale %.0f: it overflows. Trying %.0f.", too_large, float(scale)
            )

    def _accumulate(
        self, batch: Batch, key: np.ndarray, positions: int, repeats: int = 1
    ) -> dict[str, tf.Tensor]:
        inputs = batch, key, np.float32(positions), np.float32(self._train_op.nominal_weight * repeats)
        if self._trimmer:
            self._trimmer.before_pass(tuple(map(np.shape, tf.nest.flatten(batch))))
        if self._traced is not None:
            return self._traced(*inputs)
        # One graph serves every shape of batch, which spares the time and memory of a graph for each.
        self._traced = tf.function(
            lambda *inputs: self._train_op.accumulate(*inputs[:-1], weight=inputs[-1]).extras,
            input_signature=tf.nest.map_structure(_of_any_length, inputs),
            autograph=False,
        )
        self._traced.get_concrete_function()
        # While XLA compiles that graph, the interpreter is free to trace the update.
        with ThreadPoolExecutor(1, "tracer") as tracer:
            tracer.submit(self._train_op.trace_apply)
            return self._traced(*inputs)

    def _draw(self, position: Position) -> tuple[Share, Mapping[str, list[Any]]]:
        try:
            share, error = self._shares.at(position.examples_drawn), None
        except UserError as fault:
            share, error = Share([], 0, 0), str(fault)
        return share, self._consensus.exchange(
            error,
            tokens=share.tokens,
            positions=share.positions,
            micro_batches=len(share.micro_batches),
            seconds=self._seconds_per_micro_batch,
        )
