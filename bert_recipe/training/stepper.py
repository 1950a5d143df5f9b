"""Takes one global batch from the stream through the optimizer.

The host waits for the device once an update, and then holds the one vote. That vote carries the finiteness
of the gradients, the losses, requests to stop or save, and the counts of the next global batch.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from bert_recipe.data.batch import Batch
from bert_recipe.data.stream import Cursor
from bert_recipe.distributed.world import raise_first
from bert_recipe.optim.train_op import SOUND, SPIKE, Findings
from bert_recipe.training import heap
from bert_recipe.training.callbacks import Update
from bert_recipe.training.costs import flops_counter
from bert_recipe.training.feed import Counts, Feed, as_packed, on_device, shape_of
from bert_recipe.training.plan import Plan
from bert_recipe.training.programs import Program
from bert_recipe.training.run import Run
from bert_recipe.training.runtime import Runtime

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_VOTES = 0.5  # How soon a request to stop is seen inside a long window.
_FEWEST_TO_COMPILE_AHEAD = 64  # Micro-batches. A shorter run would not meet every shape.


class Stepper:
    def __init__(self, run: Run, plan: Plan, runtime: Runtime) -> None:
        self.plan = plan
        self.was_at_floor = False  # Whether the loss scale could shrink no more, in the last step.
        self.wants_checkpoint = False  # The chief's wish in the last vote.
        self.interruption: Exception | None = None  # What the last vote asks for, once its update is told.
        self._run, self._runtime, self._train_op, self._world = run, runtime, run.train_op, run.world
        self._feed = Feed(run.stream, plan, run.config, run.world.rank)
        self._blanks = self._feed.blanks(run.state.cursor)  # Its sample finds faults of the data early.
        self._flops = flops_counter(run.task)
        self._passes: dict[Any, Program] = {}
        self._trimmer = None if tf.config.get_visible_devices("GPU") else heap.Trimmer()
        self._next: dict[str, list[Any]] = {}  # Each rank's word on its share at the cursor.
        self._seconds_per_micro_batch, self._seconds_waited = _SECONDS_BETWEEN_VOTES, 0.0
        self._skips = int(self._train_op.skipped_updates)

    def close(self) -> None:
        self._feed.close()

    def warm_up(self) -> None:
        """Compiles, and calibrates a fresh loss scale. This uses up no data."""
        run, train_op = self._run, self._train_op
        if self._trimmer:
            heap.make_room_for_small_objects()
        self._feed.read_from(run.state.cursor)
        self._next = self._runtime.vote(**self._word_on(run.state.cursor))
        self._loss_names = list(self._pass_for(*self._blanks[0]).outputs)
        self._settle = Program(self._settle_and_foresee, [])
        findings = tf.nest.map_structure(tf.TensorSpec.from_tensor, self._settle.outputs[0])
        self._conclude = Program(train_op.conclude, [findings], jit_compile=train_op.concludes_in_one_program)
        micro_batches = (self.plan.steps - run.state.step) * self.plan.ranks * self.plan.accumulation
        if run.config.speed.use_xla and micro_batches >= _FEWEST_TO_COMPILE_AHEAD:
            self._compile_every_shape()
        if run.config.precision.calibrate_loss_scale and not (run.stored and run.stored.has_loss_scale):
            self._calibrate()

    def step(self, news: Callable[[], tuple[str | None, bool]] = lambda: (None, False)) -> Update:
        """Applies or skips the global batch at the cursor. If it raises, the state is as it was.

        `news` gives an error and a wish for a checkpoint, for the vote.
        """
        started, state = time.perf_counter(), self._run.state
        was_asked_to_stop = self._runtime.is_asked_to_stop
        if was_asked_to_stop and self._world.size == 1:
            self._runtime.vote()
        self._feed.read_from(state.cursor)
        total, rounds = self._counts()
        terms = self._run_window(total, rounds)
        findings, outlook = self._settle()
        ballot = findings.ballot.numpy()

        following, (error, wants_checkpoint) = self._feed.after(state.cursor), news()
        votes, self.interruption = self._runtime.poll(
            error,
            verdict=int(ballot[0]),
            untouched=np.flatnonzero(ballot[1:]).tolist(),
            losses=[sum(float(term[name]) for term in terms) for name in self._loss_names],
            was_asked_to_stop=was_asked_to_stop,
            wants_checkpoint=wants_checkpoint,
            **self._word_on(following),
        )
        if self.interruption and any(votes["was_asked_to_stop"]):
            raise self.interruption
        agreed = _agree(votes, len(ballot))
        norm, rate, can_shrink, *scales = outlook.numpy().tolist()
        # A GPU works on while the host goes on.
        self._conclude(findings._replace(ballot=tf.constant(agreed)))

        verdict, batch_size = int(agreed[0]), self.plan.batch_size_at(state.cursor.batches)
        is_applied = verdict == SOUND
        state.step, state.cursor, self._next = state.step + is_applied, following, votes
        state.tokens += total.tokens * is_applied
        self._skips += not is_applied
        self.was_at_floor, self.wants_checkpoint = not can_shrink, votes["wants_checkpoint"][0]
        losses = np.sum(votes["losses"], 0).tolist()
        metrics = dict(zip(self._loss_names, losses, strict=True)) | {
            "total_loss": sum(losses),
            "learning_rate": rate,
            "grad_norm": norm,
            "loss_scale": scales[verdict >= SPIKE],
            "skipped_updates": self._skips,
            "tokens": state.tokens,
            **self._run.task.batch_metrics(total.tokens, total.positions, total.examples),
        }
        seconds = time.perf_counter() - started
        self._seconds_per_micro_batch = seconds / rounds
        timing = seconds, self._seconds_waited
        stop, flops = self._runtime.request_stop, self._flops(total)
        return Update(
            state.step, is_applied, metrics, batch_size, total.tokens, *timing, stop, flops, verdict == SPIKE
        )

    def _word_on(self, cursor: Cursor) -> dict[str, Any]:
        started = time.perf_counter()
        share = self._feed[cursor]
        self._seconds_waited = time.perf_counter() - started
        return {"counts": share.counts, "unreadable": share.error, "seconds": self._seconds_per_micro_batch}

    def _counts(self) -> tuple[Counts, int]:
        """Those of the global batch at the cursor, and the most micro-batches that any rank has."""
        raise_first(self._next["unreadable"])
        counts = np.array(self._next["counts"])
        return Counts(*counts.sum(0).tolist()), int(counts[:, 0].max())

    def _run_window(self, total: Counts, rounds: int) -> list[dict[str, tf.Tensor]]:
        inputs, terms = self._feed[self._run.state.cursor].inputs, []
        if self._train_op.reduces_each_micro_batch:  # Every rank must then join every round.
            inputs = inputs + self._blanks[:1] * (rounds - len(inputs))
        factors = self._factors(total.positions, 1)
        vote_every = max(1, int(_SECONDS_BETWEEN_VOTES / max(self._next["seconds"])))
        for number in range(rounds):
            if number and number % vote_every == 0:
                self._runtime.vote()
            if number < len(inputs):
                terms.append(self._accumulate(*inputs[number], factors))
        return terms

    def _compile_every_shape(self) -> None:
        """All ranks do it now, so none keeps the others waiting later. The largest takes its memory first."""
        for number, (batch, key) in enumerate(reversed(self._blanks), 1):
            logger.info("Compiling shape %d of %d.", number, len(self._blanks))
            self._accumulate(batch, key, self._factors(1, 0))
            self._runtime.vote()
        self._train_op.clear()

    def _calibrate(self) -> None:
        """Lowers the loss scale until one micro-batch is finite on every rank."""
        train_op, scale = self._train_op, self._train_op.loss_scale
        # Counted as often as a window has micro-batches, to be as large on the wire as a window is.
        repeats = 1 if train_op.reduces_each_micro_batch else self.plan.accumulation
        while scale.can_shrink():
            self._runtime.vote()
            factors = self._factors(self._counts()[0].positions, repeats)
            self._accumulate(*(self._feed[self._run.state.cursor].inputs or self._blanks)[0], factors)
            if train_op.discard():
                return
            too_large = float(scale)
            scale.shrink()
            logger.info(
                "Skipped a trial at loss scale %.0f: it overflows. Trying %.0f.", too_large, float(scale)
            )

    def _factors(self, positions: int, repeats: int) -> tf.Tensor:
        return on_device(np.array([positions, self._train_op.nominal_weight * repeats], np.float32))

    def _accumulate(self, batch: Batch, key: tf.Tensor, factors: tf.Tensor) -> dict[str, tf.Tensor]:
        if self._trimmer:
            self._trimmer.before_pass(shape_of(batch))
        return self._pass_for(batch, key)(batch, key, factors)

    def _pass_for(self, batch: Batch, key: tf.Tensor) -> Program:
        """Forward, backward and accumulation. One graph serves every shape, but for cuDNN's attention."""
        speed, train_op = self._run.config.speed, self._train_op
        shape = shape_of(batch) if speed.attention == "cudnn" else None

        def spec(tensor: tf.Tensor) -> tf.TensorSpec:
            is_open = tensor.shape.rank and not shape
            return tf.TensorSpec([None, *tensor.shape[1:]] if is_open else tensor.shape, tensor.dtype)

        def run(batch: Batch, key: tf.Tensor, factors: tf.Tensor) -> dict[str, tf.Tensor]:
            return train_op.accumulate(as_packed(batch), key, factors[0], weight=factors[1]).extras

        if shape not in self._passes:
            specs = [tf.nest.map_structure(spec, batch), tf.TensorSpec.from_tensor(key), tf.TensorSpec([2])]
            is_whole = speed.use_xla and not train_op.reduces_each_micro_batch
            self._passes[shape] = Program(run, specs, jit_compile=is_whole)
        return self._passes[shape]

    def _settle_and_foresee(self) -> tuple[Findings, tf.Tensor]:
        """With all that the log says of the update, so that the host need not wait for the update itself."""
        findings, scale = self._train_op.settle(), self._train_op.loss_scale
        can_shrink = tf.cast(scale.can_shrink(), tf.float32)
        scales = scale.after(False)[0], scale.after(True)[0]
        return findings, tf.stack([findings.grad_norm, findings.scalars.rate, can_shrink, *scales])


def _agree(votes: dict[str, list[Any]], size: int) -> np.ndarray:
    """The minimum of the ranks' ballots."""
    ballot = np.zeros(size, np.int32)
    ballot[0] = min(votes["verdict"])
    ballot[1:][list(set.intersection(*map(set, votes["untouched"])))] = 1
    return ballot
