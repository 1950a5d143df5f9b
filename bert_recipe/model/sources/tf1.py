"""Weights in a name-based TensorFlow checkpoint: Google's, NVIDIA's or ours."""

import functools
import os
import re

from bert_recipe.model import bundle
from bert_recipe.model.config import BertConfig
from bert_recipe.model.head_info import HEAD_NAME, HEAD_SCOPES, HeadInfo
from bert_recipe.model.sources.base import CONFIG_NAME, Source, StoredTensor

_OPTIMIZER_STATE = re.compile(r".*/(adam_[mv]|accum|shadow)")
_KERAS_LAYER_NORM = re.compile(r"/layer_normalization(_\d+)?/")


class CheckpointSource(Source):
    def __init__(self, prefix: str, earlier: str | None = None) -> None:
        """`earlier` is what to suggest if this one, the newest of a run, turns out to be damaged."""
        self.name = prefix
        self.folder = os.path.dirname(prefix)
        self._earlier = earlier

    def config(self) -> BertConfig | None:
        path = self.file(CONFIG_NAME)
        return BertConfig.from_json_file(path) if path else None

    def head(self) -> HeadInfo | None:
        path = self.file(HEAD_NAME)
        return HeadInfo.from_json_file(path) if path else None

    def tensors(self) -> dict[str, StoredTensor]:
        # Falling back unasked would pass older weights off as the run's result.
        other = f", or name the one before it: {self._earlier}" if self._earlier else "."
        stored = bundle.Bundle(self.name, remedy=f" Restore its .index and .data files{other}")
        tensors = {}
        for name, shape in stored.shapes.items():
            if shape and not _OPTIMIZER_STATE.fullmatch(name):
                # Where the original trained a float16 variable, it kept the float32 master beside it.
                master = f"{name}/shadow" if f"{name}/shadow" in stored else name
                read = functools.partial(stored.__getitem__, master)
                tensors[_KERAS_LAYER_NORM.sub("/LayerNorm/", name)] = StoredTensor(name, shape, read)
        if self._has_unscoped_tagger(stored):
            for name in tensors.keys() & {"output_weights", "output_bias"}:
                tensors[f"{HEAD_SCOPES['token_classification']}/{name}"] = tensors.pop(name)
        return tensors

    def _has_unscoped_tagger(self, stored: bundle.Bundle) -> bool:
        """The original names a tagger like a classifier. Only a classifier trains the pooler."""
        if head := self.head():
            return head.kind == "token_classification"
        return "output_weights/adam_m" in stored and "bert/pooler/dense/kernel/adam_m" not in stored
