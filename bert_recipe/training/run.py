"""A run's model, optimizer and place in the data: built, restored or initialised, and saved."""

import dataclasses
import logging
from typing import Any

import tensorflow as tf

from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.model import weights
from bert_recipe.model.bundle import Bundle
from bert_recipe.model.layers import ModelOptions
from bert_recipe.optim import TrainOp
from bert_recipe.training import identity
from bert_recipe.training.checkpoints import CheckpointFolder
from bert_recipe.training.config import TrainingConfig
from bert_recipe.training.plan import Plan
from bert_recipe.training.state import Position, State, Stored
from bert_recipe.training.stepper import build_train_op
from bert_recipe.training.task import Task

logger = logging.getLogger(__name__)

_COMPUTE_DTYPES = {"float32": tf.float32, "fp16": tf.float16, "manual_fp16": tf.float16, "bf16": tf.bfloat16}


class Run:
    """Only rank 0 touches the output folder, so the others need not see it. All ranks make every call."""

    def __init__(self, task: Task, config: TrainingConfig, world: World, folder: CheckpointFolder) -> None:
        self.task, self.config, self.world = task, config, world
        self.plan: Plan | None = None
        self.train_op: TrainOp | None = None
        self.folder = folder
        may_write = config.do_train and not config.dry_run
        with world.failing_together():
            if config.do_train and task.train_data:
                self.plan = Plan.make(config, world.size, len(task.train_data))
            if world.is_chief and may_write:
                self.folder.lock()
        task.model = task.build_model(
            ModelOptions(
                compute_dtype=_COMPUTE_DTYPES[config.precision],
                variable_dtype=tf.float16 if config.precision == "manual_fp16" else tf.float32,
                seed=config.seed,
                recompute_activations=config.recompute_activations,
            )
        )

        # The optimizer is built with the rate that the checkpoint stored, so that is read first.
        stored = self.world.on_chief(lambda: self.folder.load_newest(self._verify))
        self._stored = Stored(**stored) if stored else None
        with world.failing_together():
            if self.plan:
                if self._stored:
                    self.plan = identity.with_stored_rate(self.plan, self._stored, config)
                self.train_op = build_train_op(task, config, self.plan, world)
        self._state = State(task.model, self.train_op, config.scales_loss)
        self.world.on_chief(self._load)
        self._state.broadcast(world)
        if may_write:
            self.world.on_chief(self.folder.set_aside_damaged)

        self.saved_step = self.step = self._stored.step if self._stored else 0
        self.position = Position(self.step, self.step * (self.plan.global_batch_size if self.plan else 0))
        if self._stored and self._stored.position:
            self.position = Position(*self._stored.position)

    @property
    def has_stored_loss_scale(self) -> bool:
        return bool(self._stored and self._stored.has_loss_scale)

    def save(self) -> None:
        """Starts writing a checkpoint, unless this step has one.

        Skips since then are left out. A resumed run repeats them, which spares overwriting a good file.
        """
        if self.step != self.saved_step:
            self._state.check_replicas(self.world)
            record = identity.describe_run(self.task, self.config, self.plan)
            self.world.on_chief(
                lambda: self.folder.save(self.step, lambda: self._state.snapshot(self.position, record))
            )
            self.saved_step = self.step

    def wait_until_saved(self) -> None:
        self.world.on_chief(self.folder.wait)

    def _verify(self, checkpoint: Bundle) -> dict[str, Any]:
        stored = Stored.read(checkpoint)
        record = identity.describe_run(self.task, self.config, self.plan)
        identity.check_same_run(stored, record, self.config.allow_changed_run)
        checkpoint.verify()
        return dataclasses.asdict(stored)

    def _load(self) -> None:
        source = self.config.init_checkpoint
        if self._stored:
            self._state.load(Bundle(self._stored.prefix))
            passed_over = f" It takes precedence over --init_checkpoint={source}." if source else ""
            logger.info(
                "%s from %s.%s", "Resuming" if self.plan else "Loaded", self._stored.prefix, passed_over
            )
        elif source:
            shapes = {name: tuple(variable.shape) for name, variable in self._state.weights.items()}
            self._state.assign(weights.load_weights(source, shapes))
        elif not self.plan:
            raise UserError(
                f"There is no checkpoint in {self.config.output_dir} to evaluate. "
                "Pass --init_checkpoint or --do_train."
            )
