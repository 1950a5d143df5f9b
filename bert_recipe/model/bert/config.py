"""BERT's config, and its published sizes."""

from typing import Any, ClassVar, Self

from bert_recipe.model.architecture import ModelConfig
from bert_recipe.model.bert.names import BERT_CLASSES

# Layers and hidden size (Turc et al., 2019).
STANDARD_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


class BertConfig(ModelConfig):
    model_type = "bert"
    has_next_sentence = True
    spared_from_decay = ("LayerNorm", "bias")
    transformers_classes = BERT_CLASSES
    fixed_settings: ClassVar = {"position_embedding_type": "absolute", "is_decoder": False}

    def build_encoder(self, options: Any, pooled: bool) -> Any:
        from bert_recipe.model.bert.layers import BertModel  # It loads TensorFlow, which takes seconds.

        return BertModel(self, options, pooled=pooled)

    @classmethod
    def standard(cls, size: str, vocab_size: int = 30522) -> Self:
        """One of the published sizes, from "tiny" to "large"."""
        layers, hidden = STANDARD_SIZES[size]
        return cls(vocab_size, hidden, layers, hidden // 64, 4 * hidden, type_vocab_size=2)
