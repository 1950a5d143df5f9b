"""The model, under the module name that users of NVIDIA's recipe import."""

from bert_recipe.model.config import BertConfig
from bert_recipe.model.dropout import dropout_key
from bert_recipe.model.encoder import BertModel
from bert_recipe.model.heads import BertForPretraining
from bert_recipe.model.layers import ModelOptions

__all__ = ["BertConfig", "BertForPretraining", "BertModel", "ModelOptions", "dropout_key"]
