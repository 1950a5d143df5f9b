"""Takes one global batch from the stream through the optimizer."""

import functools
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bert_recipe.data.batch import Batch, weightless
from bert_recipe.data.stream import Cursor, Stage
from bert_recipe.errors import UserError
from bert_recipe.model.dropout import dropout_key
from bert_recipe.optim import TrainOp
from bert_recipe.training import heap
from bert_recipe.training.callbacks import Update
from bert_recipe.training.plan import Plan
from bert_recipe.training.run import Run
from bert_recipe.training.runtime import Runtime

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_VOTES = 0.5  # How soon a request to stop is seen inside a long window.


class Share(NamedTuple):
    """This rank's part of a global batch, and its counts."""

    micro_batches: list[Batch]
    tokens: int
    positions: int
    examples: int


def trace_pass(train_op: TrainOp, inputs: tuple[Any, ...]) -> Any:
    """Forward, backward and accumulation, as one graph that serves every shape of micro-batch."""

    def of_any_length(array: np.ndarray) -> tf.TensorSpec:
        return tf.TensorSpec([None, *array.shape[1:]] if array.ndim else [], array.dtype)

    return tf.function(
        lambda *inputs: train_op.accumulate(*inputs[:-1], weight=inputs[-1]).extras,
        input_signature=tf.nest.map_structure(of_any_length, inputs),
        autograph=False,
    )


class Stepper:
    def __init__(self, run: Run, plan: Plan, runtime: Runtime) -> None:
        self.plan = plan
        self._run, self._runtime, self._train_op, self._world = run, runtime, run.train_op, run.world
        shapes = run.config.speed.max_batch_shapes if run.config.speed.pack_sequences else None
        micro_batch_size = run.config.batch.train_batch_size
        self._packer = functools.cache(
            lambda size: run.stream.packer(size, plan.ranks, micro_batch_size, shapes)
        )
        # Its sample finds faults of the data early.
        self._packer(plan.batch_size_at(run.state.cursor.batches))
        self._reader = ThreadPoolExecutor(1, "reader")
        self._ahead: dict[Cursor, Future[Share]] = {}
        self._traced: Any = None
        self._trimmer = None if tf.config.get_visible_devices("GPU") else heap.Trimmer()
        self._seconds_per_micro_batch, self._seconds_waited = _SECONDS_BETWEEN_VOTES, 0.0

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    @property
    def is_scale_at_floor(self) -> bool:
        return not self._train_op.loss_scale.can_shrink()

    def warm_up(self) -> None:
        """Lowers a fresh loss scale until one micro-batch is finite on every rank. This uses up no data."""
        run, scale = self._run, self._train_op.loss_scale
        if self._trimmer:
            heap.make_room_for_small_objects()
        is_fresh = run.config.precision.calibrate_loss_scale and not (
            run.stored and run.stored.has_loss_scale
        )
        while is_fresh and scale.can_shrink():
            share, counts = self._draw()
            # Counted as often as a window has micro-batches, to be as large on the wire as a window is.
            repeats = 1 if self._train_op.reduces_each_micro_batch else self.plan.accumulation
            self._accumulate(share.micro_batches[0], self._dropout_key(0), sum(counts["positions"]), repeats)
            if self._train_op.discard():
                return
            too_large = float(scale)
            scale.shrink()
            logger.info(
                "Skipped a trial at loss scale %.0f: it overflows. Trying %.0f.", too_large, float(scale)
            )

    def step(self) -> Update:
        """Applies or skips the global batch at the cursor. Raises `Stopped` with the state untouched."""
        started, state, train_op = time.perf_counter(), self._run.state, self._train_op
        batch_size = self.plan.batch_size_at(state.cursor.batches)
        share, counts = self._draw()
        positions, rounds = sum(counts["positions"]), max(counts["micro_batches"])
        micro_batches = list(share.micro_batches)
        if train_op.reduces_each_micro_batch:  # Every rank must then join every round.
            micro_batches += [weightless(micro_batches[-1])] * (rounds - len(micro_batches))
        vote_every = max(1, int(_SECONDS_BETWEEN_VOTES / max(counts["seconds"])))

        terms = []
        for number in range(rounds):
            if number and number % vote_every == 0:
                self._runtime.vote()
            if number < len(micro_batches):
                terms.append(self._accumulate(micro_batches[number], self._dropout_key(number), positions))
        result = train_op.apply()
        state.step, state.cursor = int(train_op.global_step), self._after(state.cursor)
        tokens = sum(counts["tokens"])
        state.tokens += tokens if result.updated else 0

        local = tf.stack([tf.add_n([term[name] for term in terms]) for name in terms[0]])
        losses = self._world.gather(local.numpy()[None]).sum(0, np.float64).tolist()
        metrics = dict(zip(terms[0], losses, strict=True)) | {
            "total_loss": sum(losses),
            "learning_rate": float(result.learning_rate),
            "grad_norm": float(result.grad_norm),
            "loss_scale": float(train_op.loss_scale),
            "skipped_updates": int(train_op.skipped_updates),
            "tokens": state.tokens,
            **self._run.task.batch_metrics(tokens, positions, sum(counts["examples"])),
        }
        seconds = time.perf_counter() - started
        self._seconds_per_micro_batch = seconds / rounds
        stop = self._runtime.request_stop
        return Update(
            state.step, bool(result.updated), metrics, batch_size, tokens, seconds, self._seconds_waited, stop
        )

    def _after(self, cursor: Cursor) -> Cursor:
        return Cursor(cursor.batches + 1, cursor.examples + self.plan.batch_size_at(cursor.batches))

    def _dropout_key(self, micro_batch: int) -> np.ndarray:
        return dropout_key(
            self._run.config.seed, self._run.state.cursor.batches, micro_batch, self._world.rank
        )

    def _draw(self) -> tuple[Share, dict[str, list[Any]]]:
        """This rank's share at the cursor, and every rank's counts. A thread reads the next share ahead."""
        started, cursor = time.perf_counter(), self._run.state.cursor
        self._ahead = {
            at: self._ahead.get(at) or self._reader.submit(self._prepare, at)
            for at in (cursor, self._after(cursor))
        }
        try:
            share, error = self._ahead[cursor].result(), None
        except UserError as fault:
            share, error = Share([], 0, 0, 0), str(fault)
        self._seconds_waited = time.perf_counter() - started
        counts = share._asdict() | {"micro_batches": len(share.micro_batches)}
        return share, self._runtime.vote(error, **counts, seconds=self._seconds_per_micro_batch)

    def _prepare(self, cursor: Cursor) -> Share:
        plan, stream, size = self.plan, self._run.stream, self.plan.batch_size_at(cursor.batches)
        stage = Stage(
            plan.global_batch_size, plan.masking_ramp.progress(cursor.batches) if plan.masking_ramp else 1
        )
        examples = stream.share(cursor, size, self._world.rank, plan.ranks, stage)
        window = (
            (np.int32(plan.window_ramp.widening(cursor.batches, stream.max_length)),)
            if plan.window_ramp
            else ()
        )
        micro_batches = [
            batch._replace(
                token_grid=batch.token_grid._replace(window=window),
                # The loss divides by the full batch size.
                example_weights=batch.example_weights * np.float32(plan.global_batch_size / size),
            )
            for batch in self._packer(size).batches(examples)
        ]
        return Share(
            micro_batches=micro_batches,
            tokens=sum(len(example.token_ids) for example in examples),
            positions=sum(len(example.positions) for example in examples),
            examples=len(examples),
        )

    def _accumulate(
        self, batch: Batch, key: np.ndarray, positions: int, repeats: int = 1
    ) -> dict[str, tf.Tensor]:
        inputs = batch, key, np.float32(positions), np.float32(self._train_op.nominal_weight * repeats)
        if self._trimmer:
            self._trimmer.before_pass(tuple(map(np.shape, tf.nest.flatten(batch))))
        if self._traced is not None:
            return self._traced(*inputs)
        self._traced = trace_pass(self._train_op, inputs)
        self._traced.get_concrete_function()
        # While XLA compiles that graph, the interpreter is free to trace the update.
        with ThreadPoolExecutor(1, "tracer") as tracer:
            tracer.submit(self._train_op.trace_apply)
            return self._traced(*inputs)
