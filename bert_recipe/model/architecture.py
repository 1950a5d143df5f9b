"""What an architecture provides. Its config leads to the rest, and can be read without loading TensorFlow."""

import abc
import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from bert_recipe import files
from bert_recipe.errors import UserError, suggestion
from bert_recipe.model.names import Table

if TYPE_CHECKING:
    from bert_recipe.model.layers import ModelOptions
    from bert_recipe.model.transformer import Encoder

logger = logging.getLogger(__name__)

# "gelu" is the tanh form, as in Google's code. A config of transformers means the erf form by that name.
ACTIVATIONS = ("gelu", "gelu_erf", "relu", "tanh", "linear")
_THEIR_ACTIVATIONS = {"gelu": "gelu_pytorch_tanh", "gelu_erf": "gelu"}


@dataclasses.dataclass(frozen=True)
class ModelConfig(abc.ABC):
    """A model's sizes, under the keys of Google's `bert_config.json`. Each architecture subclasses it."""

    vocab_size: int
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 16
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12

    model_type: ClassVar[str]
    has_next_sentence: ClassVar[bool] = False
    spared_from_decay: ClassVar[tuple[str, ...]]  # Patterns for the names of weights.
    transformers_classes: ClassVar[dict[str, Table]]  # Each class, with the names of its weights.
    fixed_settings: ClassVar[dict[str, Any]]  # Keys of which we implement one value only.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int and (type(value) is not int or value < 1):
                raise UserError(f"{field.name} must be a whole number of at least 1, not {value!r}.")
            if field.type is float and (type(value) not in (int, float) or not 0 <= value < 1):
                raise UserError(f"{field.name} must be a number from 0 to below 1, not {value!r}.")
        if self.hidden_size % self.num_attention_heads:
            raise UserError(
                f"hidden_size {self.hidden_size} must be a multiple of "
                f"num_attention_heads {self.num_attention_heads}."
            )
        if self.hidden_act not in ACTIVATIONS:
            raise UserError(f"hidden_act must be one of {', '.join(ACTIVATIONS)}, not {self.hidden_act!r}.")

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def segment_count(self) -> int:
        return self.type_vocab_size

    @abc.abstractmethod
    def build_encoder(self, options: "ModelOptions", pooled: bool) -> "Encoder":
        """A `pooled` encoder also sums up each example in one vector."""

    @classmethod
    def from_dict(cls, json_object: Mapping[str, Any]) -> Self:
        """Passes over keys that it does not know, such as `directionality` and `pooler_*`."""
        if not isinstance(json_object, Mapping) or "vocab_size" not in json_object:
            raise UserError("A model config must be a JSON object with at least a vocab_size.")
        known = [field.name for field in dataclasses.fields(cls)]
        values = {key: value for key, value in json_object.items() if key in known}
        absent = [name for name in known if name not in values]
        for key in json_object.keys() - values.keys():
            if not key.startswith("pooler_") and (nearest := suggestion(key, absent)):
                logger.warning("The model config's key %s is ignored.%s", key, nearest)
        activation, is_hugging_face = values.get("hidden_act"), "model_type" in json_object
        if activation in ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"):
            values["hidden_act"] = "gelu"
        elif is_hugging_face and activation in ("gelu", None):
            values["hidden_act"] = "gelu_erf"
        return cls(**values)

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike[str]) -> Self:
        content = files.read_json(json_file)
        with naming(json_file):
            return cls.from_dict(content)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    def to_transformers(self) -> dict[str, Any]:
        activation = _THEIR_ACTIVATIONS.get(self.hidden_act, self.hidden_act)
        return self.to_dict() | {"model_type": self.model_type, "hidden_act": activation}


@contextlib.contextmanager
def naming(file: object) -> Iterator[None]:
    """Puts the name of a file in front of any complaint about its contents."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
