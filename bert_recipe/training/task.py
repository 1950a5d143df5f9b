"""What a task gives the training loop."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from bert_recipe.data.batch import Batch
from bert_recipe.data.dataset import Dataset
from bert_recipe.model.config import BertConfig
from bert_recipe.model.layers import ModelOptions


class Outputs(NamedTuple):
    """Named tensors whose first axis runs over a micro-batch's examples, or over its positions."""

    per_example: dict[str, tf.Tensor]
    per_position: dict[str, tf.Tensor]


class Predictions(NamedTuple):
    """`Outputs` for a whole dataset, in its order and without padding."""

    per_example: dict[str, np.ndarray]
    per_position: dict[str, np.ndarray]
    position_counts: np.ndarray  # How many of the positions belong to each example.

    def by_example(self, name: str) -> list[np.ndarray]:
        return np.split(self.per_position[name], np.cumsum(self.position_counts)[:-1])


# Runs `Task.outputs` over a dataset, or its first examples. Every rank calls it and gets the whole result.
Predict = Callable[..., Predictions]


class Task(abc.ABC):
    name: ClassVar[str]
    config: BertConfig
    train_data: Dataset | None
    model: Any

    @abc.abstractmethod
    def build_model(self, options: ModelOptions) -> tf.Module:
        """The trainer keeps the result in `self.model`."""

    @abc.abstractmethod
    def losses(self, batch: Batch, dropout_key: tf.Tensor) -> dict[str, tf.Tensor]:
        """The named terms of the loss, each a float32 sum weighted by one of the batch's weights.

        The trainer has divided those weights by their totals over the global batch.
        """

    @abc.abstractmethod
    def outputs(self, batch: Batch) -> Outputs:
        """What `evaluate` and `finish` need from the model, with dropout off."""

    @abc.abstractmethod
    def evaluate(self, predict: Predict) -> dict[str, float]:
        """The metrics on held-out data."""

    def finish(self, predict: Predict) -> Mapping[str, str]:
        """Runs on every rank, after the last evaluation. Returns files for the output folder, by name."""
        return {}

    def run_files(self) -> Mapping[str, str]:
        """Files that make the output folder usable alone, such as the vocabulary. The config is added."""
        return {}

    def settings(self) -> Mapping[str, Any]:
        """JSON values, beyond the data and the model, that must not change under an existing run."""
        return {}
