"""Weights as `transformers` stores them: safetensors and a config.json, in a folder or on the Hub."""

import contextlib
import functools
import logging
import os
import posixpath
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors

from bert_recipe import files, hub
from bert_recipe.distributed import watchdog
from bert_recipe.errors import UserError
from bert_recipe.model.config import BertConfig
from bert_recipe.model.head_info import HeadInfo
from bert_recipe.model.sources.base import CONFIG_NAME, WORD_BIAS, WORD_EMBEDDINGS, Source, StoredTensor

logger = logging.getLogger(__name__)

WEIGHTS_NAME = "model.safetensors"
SHARD_INDEX_NAME = f"{WEIGHTS_NAME}.index.json"
ARCHITECTURES = {
    "classification": "BertForSequenceClassification",
    "regression": "BertForSequenceClassification",
    "question_answering": "BertForQuestionAnswering",
    "token_classification": "BertForTokenClassification",
}
CONVERSION_ADVICE = (
    "Only safetensors are read, because loading a pickle can run code. Load the model in transformers "
    "and call save_pretrained to convert it."
)
# Settings that change what a model computes without changing its tensors' names.
_STANDARD_BERT = {"model_type": "bert", "position_embedding_type": "absolute", "is_decoder": False}
_THEIR_DEFAULTS = {"model_type": "bert", "vocab_size": 30522, "type_vocab_size": 2}
_WRAPPERS = re.compile(r"^((module|model|_orig_mod)\.)*")  # Left by DDP, Lightning and torch.compile.
_DECODER = "cls/predictions/decoder"


def their_name(name: str) -> str:
    """What `transformers` calls one of our variables. It stores a `kernel` transposed."""
    if name == WORD_BIAS:
        return "cls.predictions.bias"
    if name.endswith("_embeddings"):
        name += "/weight"
    scope, leaf = posixpath.split(name)
    scope = {"": "classifier", "cls/tagger": "classifier", "cls/squad": "qa_outputs"}.get(scope, scope)
    leaf = "bias" if leaf in ("bias", "beta", "output_bias") else "weight"
    return f"{scope}/{leaf}".replace("/layer_", "/layer/").replace("/", ".")


def _our_name(name: str, head: HeadInfo | None) -> str:
    scope, _, leaf = _WRAPPERS.sub("", name).replace(".layer.", ".layer_").replace(".", "/").rpartition("/")
    if scope.startswith(("embeddings", "encoder", "pooler")):  # A bare BertModel.
        scope = f"bert/{scope}"
    linear_heads = {"cls/predictions": scope, "cls/seq_relationship": scope, "qa_outputs": "cls/squad"}
    if head:  # Only the config tells whether `classifier` reads the pooler or each token.
        linear_heads["classifier"] = head.scope
    if scope in linear_heads:
        return posixpath.join(linear_heads[scope], "output_weights" if leaf == "weight" else f"output_{leaf}")
    if scope.endswith("_embeddings"):
        return scope
    renamed = {"weight": "gamma", "bias": "beta"} if scope.endswith("LayerNorm") else {"weight": "kernel"}
    return posixpath.join(scope, renamed.get(leaf, leaf))


class SafetensorsSource(Source):
    def __init__(self, name: str, folder: str | None, weights_name: str | None = None) -> None:
        self.name = name
        self.folder = folder
        self._weights_name = weights_name

    def config(self) -> BertConfig | None:
        if self._settings is None:
            path = self.file(CONFIG_NAME)
            return BertConfig.from_json_file(path) if path else None
        try:
            return BertConfig.from_dict(_THEIR_DEFAULTS | self._settings)
        except UserError as error:
            raise UserError(f"The config.json of {self.name}: {error}") from None

    def head(self) -> HeadInfo | None:
        architectures = (self._settings or {}).get("architectures") or ()
        kind = next((kind for kind, name in ARCHITECTURES.items() if name in architectures), None)
        if kind is None or kind == "question_answering":
            return HeadInfo(kind) if kind else None
        labels = self._labels(self._settings or {})
        is_regression = kind == "classification" and len(labels) == 1
        return HeadInfo("regression") if is_regression else HeadInfo(kind, labels)

    def tensors(self) -> dict[str, StoredTensor]:
        head = self.head()
        tensors = {}
        for path in self._shards():
            shard = _open(path)
            for stored_name in shard.keys():  # noqa: SIM118
                name = _our_name(stored_name, head)
                shape = tuple(shard.get_slice(stored_name).get_shape())
                transpose = name.endswith("/kernel") and not name.startswith(_DECODER)
                read = functools.partial(_read, shard, path, stored_name, transpose)
                tensors[name] = StoredTensor(stored_name, shape[::-1] if transpose else shape, read)
        tensors.pop("bert/embeddings/position_ids", None)  # A constant that old versions saved.
        self._merge_tied(tensors, f"{_DECODER}/kernel", WORD_EMBEDDINGS)
        self._merge_tied(tensors, f"{_DECODER}/bias", WORD_BIAS)
        return tensors

    @functools.cached_property
    def _settings(self) -> dict[str, Any] | None:
        path = self.file("config.json")
        if path is None:
            return None
        settings = files.read_json(path)
        if not isinstance(settings, dict):
            raise UserError(f"{path} must be a JSON object.")
        for key, standard in _STANDARD_BERT.items():
            if settings.get(key) not in (standard, None):
                raise UserError(
                    f"{self.name} is not a standard BERT: its {key} is {settings[key]!r}, not {standard!r}. "
                    "Choose another model."
                )
        return settings

    def _labels(self, settings: dict[str, Any]) -> tuple[str, ...]:
        try:
            if names := settings.get("id2label"):
                return tuple(str(names[str(index)]) for index in range(len(names)))
            return unnamed_labels(settings.get("num_labels") or settings.get("_num_labels") or 2)
        except (KeyError, TypeError):
            raise UserError(
                f"The config.json of {self.name}: id2label must name each id from 0 up, with no gaps."
            ) from None

    def _shards(self) -> list[str]:
        if path := self.file(self._weights_name or WEIGHTS_NAME):
            return [path]
        if not (index := self.file(SHARD_INDEX_NAME)):
            raise UserError(f"{self.name} has no {WEIGHTS_NAME}. {CONVERSION_ADVICE}")
        try:
            names = sorted(set(map(os.path.basename, files.read_json(index)["weight_map"].values())))
        except (AttributeError, KeyError, TypeError):
            raise UserError(f"{index} has no valid weight_map. Get a whole copy of the model.") from None
        paths = []
        for name in names:
            if not (path := self.file(name)):
                raise UserError(f"{self.name} lacks its shard {name}. Get a whole copy of the model.")
            paths.append(path)
        return paths

    def _merge_tied(self, tensors: dict[str, StoredTensor], alias: str, name: str) -> None:
        """A tied tensor may be stored under either of its names, or under both."""
        if not (twin := tensors.pop(alias, None)):
            return
        kept = tensors.setdefault(name, twin)
        if kept is twin or np.array_equal(kept.read(), twin.read()):
            return
        if name == WORD_BIAS:
            tensors[name] = twin  # The one that transformers adds to the logits.
        else:
            logger.warning(
                "%s has a masked-language decoder that is not tied to its word embeddings. Here the "
                "embeddings serve as both, so its masked-language predictions will differ.",
                self.name,
            )


class HubSource(SafetensorsSource):
    def __init__(self, name: str) -> None:
        super().__init__(name, folder=None)
        if self._settings is None:
            raise UserError(
                f"There is no path {name} here, and no model of that name with a config.json on the "
                "Hugging Face Hub. Check the spelling."
            )

    def file(self, name: str) -> str | None:
        with _beating():
            path = hub.fetch(self.name, name)
        return str(path) if path else None


def unnamed_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


@contextlib.contextmanager
def _beating() -> Iterator[None]:
    """A slow download is no stall. The Hub's client gives up by itself when no bytes come."""
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(0.5):
            watchdog.beat()

    threading.Thread(target=beat, name="download", daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _open(path: str) -> Any:
    if files.is_remote(path):
        raise UserError(f"Safetensors are read from local files only. Copy the folder of {path} here.")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, OSError) as error:
        if os.path.getsize(path) < 1024 and b"git-lfs" in files.read_bytes(path):
            raise UserError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull") from None
        raise UserError(f"Cannot read {path} ({error}). Get a whole copy of it.") from None


def _read(shard: Any, path: str, name: str, transpose: bool) -> np.ndarray:
    stored_type = shard.get_slice(name).get_dtype()
    # NumPy knows bfloat16 because TensorFlow has registered it.
    if stored_type not in ("F16", "BF16", "F32", "F64"):
        raise UserError(f"{path} holds {name} as {stored_type}. Use a model that is not quantised.")
    values = shard.get_tensor(name)
    return values.T if transpose else values
