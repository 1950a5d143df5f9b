"""Name-based TensorFlow checkpoints: `<prefix>.index` and its data files."""

import glob
import os
import re
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bert_recipe import files
from bert_recipe.errors import UserError

_NUMBERED_INDEX = re.compile(r"model\.ckpt-(\d+)\.index")
# TensorFlow's reader takes the first four for a pattern. The rest stand for bytes that are not UTF-8.
_MISREAD_CHARACTERS = re.compile(r"[*?[\\\udc80-\udcff]")
_READ_ERRORS = (tf.errors.OpError, RuntimeError, ValueError, IndexError)


class DamagedCheckpoint(UserError):
    """A checkpoint with a file that is missing, cut short or corrupt."""


def prefix_for(folder: str, step: int) -> str:
    return os.path.join(folder, f"model.ckpt-{step}")


def names_in(folder: str) -> list[str]:
    """Leaves out hidden names, such as the "._" twins that macOS adds to archives."""
    return [os.path.basename(path) for path in files.matches_in(folder, "*")]


def saved_steps(folder: str) -> list[int]:
    """The steps of a run's checkpoints, rising. They are found by name, so the folder may have been moved."""
    return sorted(int(match[1]) for match in map(_NUMBERED_INDEX.fullmatch, names_in(folder)) if match)


def plainly_named_folder() -> tempfile.TemporaryDirectory[str]:
    """A place for links to files whose names TensorFlow would misread. TMPDIR may have such a name too."""
    is_plain = not _MISREAD_CHARACTERS.search(tempfile.gettempdir())
    return tempfile.TemporaryDirectory(dir=None if is_plain else "/tmp")


class Bundle:
    """Reads tensors one at a time, verifying the checksum of each. `remedy` ends the message on damage."""

    def __init__(self, prefix: str, remedy: str = "") -> None:
        self.prefix, self._remedy = prefix, remedy
        needs_alias = _MISREAD_CHARACTERS.search(prefix) and not files.is_remote(prefix)
        self._alias = self._link_under_a_plain_name() if needs_alias else prefix
        try:
            self._reader = tf.compat.v1.train.NewCheckpointReader(self._alias)
            shapes = self._reader.get_variable_to_shape_map()
        except _READ_ERRORS as error:
            raise self._damaged(error) from None
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> np.ndarray:
        try:
            return self._reader.get_tensor(name)
        except _READ_ERRORS as error:
            raise self._damaged(error) from None

    def verify(self) -> None:
        for name in self.shapes:
            self[name]

    def _link_under_a_plain_name(self) -> str:
        """Escaping would not help: the reader uses its prefix first as a pattern and then as a path."""
        links = plainly_named_folder()
        weakref.finalize(self, links.cleanup)
        folder, stem = os.path.split(self.prefix)
        for path in files.matches_in(os.path.realpath(folder), f"{glob.escape(stem)}.*"):
            os.symlink(path, f"{links.name}/checkpoint{os.path.basename(path).removeprefix(stem)}")
        return f"{links.name}/checkpoint"

    def _damaged(self, error: Exception) -> DamagedCheckpoint:
        cause = str(getattr(error, "message", error)).strip().partition("\n")[0].rstrip(".")
        cause = cause.replace(self._alias, self.prefix)
        return DamagedCheckpoint(f"The checkpoint {self.prefix} cannot be read ({cause}).{self._remedy}")


def write_bundle(prefix: str, tensors: Mapping[str, Any]) -> None:
    with tf.device("CPU:0"):
        values = [tf.convert_to_tensor(value) for value in tensors.values()]
        slices = [""] * len(values)
        tf.raw_ops.SaveV2(
            prefix=os.fsencode(prefix), tensor_names=list(tensors), shape_and_slices=slices, tensors=values
        )
