"""Name-based TensorFlow checkpoints: `<prefix>.index` and its data files."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bert_recipe.distributed import watchdog
from bert_recipe.errors import UserError

_NUMBERED_INDEX = re.compile(r"model\.ckpt-(\d+)\.index")


class DamagedCheckpoint(UserError):
    def __init__(self, prefix: str, error: Exception) -> None:
        cause = str(getattr(error, "message", error)).strip().partition("\n")[0].rstrip(".")
        super().__init__(f"The checkpoint {prefix} cannot be read ({cause}).")


def prefix_for(folder: str, step: int) -> str:
    return os.path.join(folder, f"model.ckpt-{step}")


def saved_steps(folder: str) -> list[int]:
    """The steps of a run's checkpoints, rising. Found by name, so the folder may have been moved."""
    names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
    return sorted(int(match[1]) for match in map(_NUMBERED_INDEX.fullmatch, names) if match)


class Bundle:
    """Reads tensors one at a time, verifying the checksum of each."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        try:
            self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            shapes = self._reader.get_variable_to_shape_map()
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            raise DamagedCheckpoint(prefix, error) from None
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> np.ndarray:
        try:
            return self._reader.get_tensor(name)
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            raise DamagedCheckpoint(self.prefix, error) from None

    def verify(self) -> None:
        for name in self.shapes:
            self[name]
            watchdog.beat()


def write_bundle(prefix: str, tensors: Mapping[str, Any]) -> None:
    with tf.device("CPU:0"):
        values = [tf.convert_to_tensor(value) for value in tensors.values()]
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=list(tensors), shape_and_slices=[""] * len(values), tensors=values
        )
