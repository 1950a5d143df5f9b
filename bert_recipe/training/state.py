"""All that a run needs to go on, as it stands in the ranks' memory and in a checkpoint."""

import json
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bert_recipe.data.stream import Cursor
from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError, refuse_later_format
from bert_recipe.model.bundle import Bundle
from bert_recipe.model.layers import named_variables
from bert_recipe.optim import TrainOp

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_VERSION_KEY = "bert_recipe/format_version"
_RUN_KEY = "bert_recipe/run"
_CURSOR_KEYS = ("bert_recipe/batches_drawn", "bert_recipe/examples_drawn")
_TOKENS_KEY = "bert_recipe/tokens"
_STEP_KEY = "global_step"
# How far rounding may take a replica from the chief's, as a share of a tensor's largest value. Ranks apply
# the same gradients, so their errors of about 1e-7 an update add up but do not feed on one another.
_ROUNDING = 1e-3


class Carried:
    """A snapshot that reads as a checkpoint does. It takes a run across a change of ranks."""

    prefix = "the state in memory"

    def __init__(self, snapshot: Mapping[str, Any]) -> None:
        self._values = {
            name: v.encode() if isinstance(v, str) else np.asarray(v) for name, v in snapshot.items()
        }
        self.shapes = {name: np.shape(value) for name, value in self._values.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Any:
        return self._values[name]


class Stored(NamedTuple):
    """What a checkpoint says about its run. Those of NVIDIA's recipe say only their step."""

    prefix: str
    step: int
    cursor: list[int] | None
    tokens: int
    run: dict[str, Any] | None
    has_loss_scale: bool

    @classmethod
    def read(cls, checkpoint: Bundle | Carried) -> "Stored":
        if _STEP_KEY not in checkpoint:
            raise UserError(f"{checkpoint.prefix} has no global_step. Use it as --init_checkpoint instead.")
        step = int(checkpoint[_STEP_KEY])
        if _VERSION_KEY not in checkpoint:
            return cls(checkpoint.prefix, step, None, 0, None, False)
        refuse_later_format(checkpoint.prefix, int(checkpoint[_VERSION_KEY]), FORMAT_VERSION)
        cursor = [int(checkpoint[key]) for key in _CURSOR_KEYS]
        tokens = int(checkpoint[_TOKENS_KEY]) if _TOKENS_KEY in checkpoint else 0
        run = json.loads(bytes(checkpoint[_RUN_KEY]))
        return cls(checkpoint.prefix, step, cursor, tokens, run, "loss_scale/scale" in checkpoint)


class State:
    """The step, the cursor and the variables. A float32 master takes the name of its weight."""

    def __init__(self, model: tf.Module, train_op: TrainOp | None, scales_loss: bool = False) -> None:
        self._train_op = train_op
        self.step, self.cursor = 0, Cursor()
        self.tokens = 0  # The real tokens of all updates so far.
        self.weights = named_variables(model)
        if len(self.weights) < len(model.trainable_variables):
            raise UserError("Some of the model's variables share a name. Checkpoints need one for each.")
        self._required: dict[str, tf.Variable] = {}
        self._optional: dict[str, tf.Variable] = {}
        if train_op:
            for parameter in train_op.parameters:
                self.weights[parameter.path] = parameter.master
                for slot, name in train_op.optimizer.slot_names(
                    parameter.path, parameter.master.shape
                ).items():
                    self._required[f"{parameter.path}/{name}"] = getattr(parameter, slot)
            self._required[_STEP_KEY] = train_op.global_step
            self._optional["skipped_updates"] = train_op.skipped_updates
            if scales_loss:
                self._optional |= {v.name.removesuffix(":0"): v for v in train_op.loss_scale.variables}
            for variable in train_op.spikes.variables if train_op.spikes else ():
                self._optional[f"bert_recipe/{variable.name.removesuffix(':0')}"] = variable
        self._required |= self.weights
        self._variables = self._required | self._optional

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            self._variables[name].assign(tf.cast(value, self._variables[name].dtype))

    def load(self, checkpoint: Bundle | Carried) -> None:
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

    def broadcast(self, world: World) -> None:
        """Makes every rank's variables the chief's, and the model's weights their masters."""
        if world.size > 1:
            for variable in self._variables.values():
                variable.assign(world.broadcast(variable.read_value()))
        if self._train_op:
            self._train_op.copy_masters_to_model()

    def snapshot(self, run: Mapping[str, Any]) -> dict[str, Any]:
        """Host values that later updates leave alone, because TensorFlow copies a shared buffer on write."""
        with tf.device("CPU:0"):
            tensors = {name: tf.identity(variable) for name, variable in self._variables.items()}
        tensors |= dict(zip(_CURSOR_KEYS, map(np.int64, self.cursor), strict=True))
        tensors[_TOKENS_KEY] = np.int64(self.tokens)
        return tensors | {_VERSION_KEY: np.int64(FORMAT_VERSION), _RUN_KEY: json.dumps(run, sort_keys=True)}

    def reconcile(self, world: World) -> str | None:
        """Gives all ranks the chief's state if they differ only by rounding. Else it says how they do."""
        if world.size == 1:
            return None
        checksums = world.gather(np.array([[_checksum(v) for v in self._variables.values()]], np.int64))
        names = [
            name for name, column in zip(self._variables, checksums.T, strict=True) if len(set(column)) > 1
        ]
        if not names:
            return None
        distances = world.gather(np.array([[_distance_from_chief(self._variables[n], world) for n in names]]))
        rank, worst = np.unravel_index(distances.argmax(), distances.shape)  # A NaN counts as the largest.
        finding = f"Rank {rank}'s {names[worst]} differs from rank 0's by a share of {distances.max():.1e}"
        if not distances[rank, worst] <= _ROUNDING:
            return finding
        logger.warning("%s. That is only rounding, so all ranks take rank 0's state and go on.", finding)
        self.broadcast(world)
        return None


def _distance_from_chief(variable: tf.Variable, world: World) -> float:
    mine, chiefs = variable.numpy(), world.broadcast(variable.read_value()).numpy()
    if not variable.dtype.is_floating:  # A count cannot be off by rounding.
        return 0.0 if mine == chiefs else np.inf
    return float(abs(mine - chiefs).max() / max(abs(chiefs).max(), np.finfo(np.float32).tiny))


def _checksum(variable: tf.Variable) -> int:
    return int(tf.reduce_sum(tf.cast(tf.bitcast(variable.read_value(), tf.uint32), tf.int64)))
