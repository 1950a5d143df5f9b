"""What every place that holds weights offers, whatever its format."""

import abc
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bert_recipe import files
from bert_recipe.model.config import BertConfig
from bert_recipe.model.head_info import HeadInfo

CONFIG_NAME = "bert_config.json"
WORD_EMBEDDINGS = "bert/embeddings/word_embeddings"
WORD_BIAS = "cls/predictions/output_bias"


class StoredTensor(NamedTuple):
    """A weight in the layout that our model uses. It stays on the disk until it is read."""

    stored_name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


class Source(abc.ABC):
    name: str  # For messages.
    folder: str | None  # None for a model on the Hub.

    def file(self, name: str) -> str | None:
        """The path of a file that comes with the weights, if there is one."""
        path = os.path.join(self.folder or "", name)
        return path if files.exists(path) else None

    @abc.abstractmethod
    def config(self) -> BertConfig | None: ...

    @abc.abstractmethod
    def head(self) -> HeadInfo | None: ...

    @abc.abstractmethod
    def tensors(self) -> dict[str, StoredTensor]:
        """The model's weights under our names, without any optimizer's state."""
