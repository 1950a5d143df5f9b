"""What `pack` writes and `run` reads. Weights come from a seed and gradients are sketched, to stay small."""

import dataclasses
import gzip
import json
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

VERSION = 1
_MANIFEST = "manifest.json"
_WEIGHT_DEVIATION = 0.02
_SKETCH_SIZE = 4096


@dataclasses.dataclass(frozen=True)
class Argument:
    name: str
    shape: Sequence[int]
    dtype: str
    start: Literal["seeded", "zeros"] | list[Any]  # A list holds the values themselves.

    def first_value(self) -> np.ndarray:
        if self.start == "seeded":
            return seeded_weight(self.name, self.shape)
        if self.start == "zeros":
            return np.zeros(self.shape, self.dtype)
        return np.array(self.start, self.dtype).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Program:
    """A StableHLO module. Its results are a float32 scalar, then the new value of each of `written`."""

    text: str
    arguments: list[Argument]
    written: list[str]

    def save(self, path: Path) -> None:
        path.write_bytes(gzip.compress(json.dumps(self, default=vars).encode(), compresslevel=6))

    @classmethod
    def load(cls, path: Path) -> "Program":
        stored = json.loads(gzip.decompress(path.read_bytes()))
        return cls(stored["text"], [Argument(**fields) for fields in stored["arguments"]], stored["written"])


@dataclasses.dataclass(frozen=True)
class Case:
    """A step that is checked or timed, and the names of its files."""

    name: str
    config: dict[str, Any]
    precision: str
    length: int
    tokens: int
    flops: float  # Of one step, counting only the work that the loss needs.
    update_file: str | None = None  # The lengths of a model share it. A check has none.
    has_cudnn: bool = False  # Whether the same step is there with cuDNN's attention too.

    @property
    def step_file(self) -> str:
        return f"{self.name}.step.json.gz"

    @property
    def cudnn_step_file(self) -> str:
        return f"{self.name}.cudnn_step.json.gz"

    @property
    def examples_file(self) -> str:
        return f"{self.name}.examples.npz"

    @property
    def answers_file(self) -> str:
        return f"{self.name}.answers.npz"


def write_cases(folder: Path, cases: Sequence[Case]) -> None:
    (folder / _MANIFEST).write_text(json.dumps({"version": VERSION, "cases": cases}, default=vars, indent=1))


def read_cases(folder: Path) -> dict[str, Case]:
    path, remedy = folder / _MANIFEST, "Make the folder with: python -m benchmarks.gpu.pack FOLDER"
    if not path.is_file():
        raise ValueError(f"{path} does not exist. {remedy}")
    manifest = json.loads(path.read_text())
    if manifest["version"] != VERSION:
        raise ValueError(f"{path} has format version {manifest['version']}, not {VERSION}. {remedy}")
    return {fields["name"]: Case(**fields) for fields in manifest["cases"]}


def seeded_weight(name: str, shape: Sequence[int]) -> np.ndarray:
    """Uniform values around 1 for a layer norm's scale, and around 0 for the rest."""
    values = _noise(name, math.prod(shape)) * np.float32(_WEIGHT_DEVIATION * math.sqrt(3) / 2**15)
    return (values + 1 if name.endswith("gamma") else values).reshape(shape)


def sketch(gradient: np.ndarray) -> np.ndarray:
    """Adds the elements into a few sums with random signs, which keeps distances (Charikar et al., 2002)."""
    signed = np.where(_noise("signs", gradient.size) < 0, -gradient.ravel(), gradient.ravel())
    width = min(_SKETCH_SIZE, signed.size)
    return np.pad(signed, (0, -signed.size % width)).reshape(-1, width).sum(0, np.float64)


def _noise(name: str, count: int) -> np.ndarray:
    # NumPy promises the same raw bits in every version, and makes no such promise for its distributions.
    return np.random.PCG64(zlib.crc32(name.encode())).random_raw(count // 4 + 1).view(np.int16)[:count]
