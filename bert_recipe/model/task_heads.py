"""The encoder under the linear head of a fine-tuning task."""

import tensorflow as tf

from bert_recipe.data.batch import Batch
from bert_recipe.model.config import BertConfig
from bert_recipe.model.dropout import dropout
from bert_recipe.model.encoder import BertModel
from bert_recipe.model.head_info import HeadInfo
from bert_recipe.model.heads import LinearHead
from bert_recipe.model.layers import ModelOptions


class BertForFineTuning(tf.Module):
    def __init__(self, config: BertConfig, head: HeadInfo, options: ModelOptions | None = None) -> None:
        super().__init__()
        self.bert = BertModel(config, options)
        self.head = LinearHead(config, self.bert.options, head.scope, head.classes)
        self._reads_each_token = head.reads_each_token
        # The original has no dropout under its SQuAD head.
        self._dropout_rate = 0.0 if head.kind == "question_answering" else config.hidden_dropout_prob

    def __call__(self, batch: Batch, dropout_key: tf.Tensor | None = None) -> tf.Tensor:
        """Float32 logits: `[E, classes]` from a head on whole sequences, else `[P, classes]`."""
        at_positions, pooled = self.bert.encode(batch, dropout_key)
        states = at_positions if self._reads_each_token else pooled
        return self.head(dropout(states, self._dropout_rate, dropout_key, "head"))
