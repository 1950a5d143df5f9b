"""The sizes of a BERT model, in the format of `bert_config.json`."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from bert_recipe import files
from bert_recipe.errors import UserError, suggestion

__all__ = ["BertConfig"]

logger = logging.getLogger(__name__)

# "gelu" is the tanh form, as in the original. A Hugging Face config means the erf form by that name.
ACTIVATIONS = ("gelu", "gelu_erf", "relu", "tanh", "linear")
# Layers and hidden size (Turc et al., 2019).
STANDARD_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


@dataclasses.dataclass(frozen=True)
class BertConfig:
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

    @classmethod
    def standard(cls, size: str, vocab_size: int = 30522) -> "BertConfig":
        """One of the published sizes, from "tiny" to "large"."""
        layers, hidden = STANDARD_SIZES[size]
        return cls(vocab_size, hidden, layers, hidden // 64, 4 * hidden, type_vocab_size=2)

    @classmethod
    def from_dict(cls, json_object: Mapping[str, Any]) -> "BertConfig":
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
    def from_json_file(cls, json_file: str | os.PathLike[str]) -> "BertConfig":
        content = files.read_json(json_file)
        try:
            return cls.from_dict(content)
        except UserError as error:
            raise UserError(f"{json_file}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"
