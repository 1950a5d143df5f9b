"""BERT's layers, under their public names."""

from bert_recipe.model.bert.layers import BertModel, Embeddings, EncoderLayer, Pooler
from bert_recipe.model.transformer import BertOutput

__all__ = ["BertModel", "BertOutput", "Embeddings", "EncoderLayer", "Pooler"]
