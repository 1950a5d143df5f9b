"""What a checkpoint holds, and how it gets into and out of every rank's variables."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bert_recipe.distributed import watchdog
from bert_recipe.distributed.world import World
from bert_recipe.errors import SharedError, UserError, refuse_later_format
from bert_recipe.model.bundle import Bundle
from bert_recipe.model.layers import named_variables
from bert_recipe.optim import TrainOp

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_VERSION_KEY = "bert_recipe/format_version"
_RUN_KEY = "bert_recipe/run"
_POSITION_KEYS = ("bert_recipe/batches_drawn", "bert_recipe/examples_drawn")
_STEP_KEY = "global_step"


@dataclasses.dataclass
class Position:
    """How much of the stream of examples has been used, by updates and by skips."""

    batches_drawn: int = 0
    examples_drawn: int = 0


@dataclasses.dataclass(frozen=True)
class Stored:
    """What a checkpoint says about its run. The original recipe's say only their step."""

    prefix: str
    step: int
    position: list[int] | None
    run: dict[str, Any] | None
    has_loss_scale: bool

    @classmethod
    def read(cls, checkpoint: Bundle) -> "Stored":
        if _STEP_KEY not in checkpoint:
            raise UserError(f"{checkpoint.prefix} has no global_step. Use it as --init_checkpoint instead.")
        step = int(checkpoint[_STEP_KEY])
        if _VERSION_KEY not in checkpoint:
            return cls(checkpoint.prefix, step, None, None, False)
        refuse_later_format(checkpoint.prefix, int(checkpoint[_VERSION_KEY]), FORMAT_VERSION)
        position = [int(checkpoint[key]) for key in _POSITION_KEYS]
        run = json.loads(bytes(checkpoint[_RUN_KEY]))
        return cls(checkpoint.prefix, step, position, run, "loss_scale/scale" in checkpoint)


class State:
    """A run's variables by checkpoint name. Where a weight has a float32 master, the master has its name."""

    def __init__(self, model: tf.Module, train_op: TrainOp | None, scales_loss: bool = False) -> None:
        self._train_op = train_op
        self.weights = named_variables(model)
        self._required: dict[str, tf.Variable] = {}
        self._optional: dict[str, tf.Variable] = {}
        if train_op:
            for parameter in train_op.parameters:
                self.weights[parameter.path] = parameter.master
                self._required[f"{parameter.path}/adam_m"] = parameter.m
                self._required[f"{parameter.path}/adam_v"] = parameter.v
            self._required[_STEP_KEY] = train_op.global_step
            self._optional["skipped_updates"] = train_op.skipped_updates
            if scales_loss:
                self._optional |= {v.name.removesuffix(":0"): v for v in train_op.loss_scale.variables}
        self._required |= self.weights
        self._variables = self._required | self._optional

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            self._variables[name].assign(tf.cast(value, self._variables[name].dtype))

    def load(self, checkpoint: Bundle) -> None:
        for name, variable in self._required.items():
            if checkpoint.shapes.get(name) != tuple(variable.shape):
                found = f"shape {list(checkpoint.shapes[name])}" if name in checkpoint else "nothing"
                raise UserError(
                    f"{checkpoint.prefix} has {found} for {name}, "
                    f"but this run needs shape {variable.shape.as_list()}. "
                    "Use the run's own config, or another --output_dir."
                )
        for name in filter(checkpoint.__contains__, self._variables):
            self.assign({name: checkpoint[name]})
            watchdog.beat()

    def broadcast(self, world: World) -> None:
        """Makes every rank's variables rank 0's, and the model's weights their masters."""
        if world.size > 1:
            for variable in self._variables.values():
                variable.assign(world.broadcast(variable.read_value()))
                watchdog.beat()
        if self._train_op:
            self._train_op.copy_masters_to_model()

    def snapshot(self, position: Position, run: Mapping[str, Any]) -> dict[str, Any]:
        """Host values that later updates leave alone: TensorFlow copies a shared buffer on write."""
        with tf.device("CPU:0"):
            tensors = {name: tf.identity(variable) for name, variable in self._variables.items()}
        counters = dict(zip(_POSITION_KEYS, map(np.int64, dataclasses.astuple(position)), strict=True))
        return (
            tensors
            | counters
            | {_VERSION_KEY: np.int64(FORMAT_VERSION), _RUN_KEY: json.dumps(run, sort_keys=True)}
        )

    def check_replicas(self, world: World) -> None:
        """Ends the job if any two ranks differ in one bit of one variable."""
        if world.size == 1:
            return
        checksums = np.array([[_checksum(variable) for variable in self._variables.values()]], np.int64)
        gathered = world.gather(checksums)
        differing = np.argwhere(gathered != gathered[0])
        if len(differing):
            rank, column = differing[0]
            raise SharedError(
                f"Rank {rank} no longer has the same {list(self._variables)[column]} as rank 0, "
                "which points to faulty hardware or mixed software versions. Nothing was saved. "
                "Rerun to resume."
            )


def _checksum(variable: tf.Variable) -> int:
    return int(tf.reduce_sum(tf.cast(tf.bitcast(variable.read_value(), tf.uint32), tf.int64)))
