"""The layers that turn the encoder's states into logits, and the pre-training model."""

import tensorflow as tf

from bert_recipe.data.batch import Batch
from bert_recipe.model import ops
from bert_recipe.model.config import BertConfig
from bert_recipe.model.encoder import BertModel
from bert_recipe.model.layers import Dense, Layer, LayerNorm, ModelOptions
from bert_recipe.model.products import projected_cross_entropy

__all__ = ["BertForPretraining", "LinearHead", "MaskedLanguageHead"]

_TENSOR_CORE_VOCAB_MULTIPLE = 64
_IMPOSSIBLE_LOGIT = -3e4  # Within float16's range.


class MaskedLanguageHead(Layer):
    def __init__(self, config: BertConfig, options: ModelOptions) -> None:
        super().__init__(config, options, "cls/predictions")
        size = config.hidden_size
        self.dense = Dense(config, options, f"{self.scope}/transform/dense", size, size)
        self.norm = LayerNorm(config, options, f"{self.scope}/transform")
        self.bias = self.zero_weight("output_bias", config.vocab_size)

    def __call__(self, states: tf.Tensor, word_embeddings: tf.Variable) -> tf.Tensor:
        """Logits over the vocabulary. For tensor cores it is padded with pieces of probability 0."""
        table, bias = self.cast(word_embeddings), self.bias
        if self.options.tensor_cores and (extra := -self.config.vocab_size % _TENSOR_CORE_VOCAB_MULTIPLE):
            table = tf.pad(table, [[0, extra], [0, 0]])
            bias = tf.pad(bias, [[0, extra]], constant_values=_IMPOSSIBLE_LOGIT)
        return self.add_bias(self.matmul(self._transform(states), table, transpose_b=True), bias)

    def losses(self, states: tf.Tensor, word_embeddings: tf.Variable, labels: tf.Tensor) -> tf.Tensor:
        """The cross-entropy of each row of the logits."""
        if self.options.tensor_cores or self.options.compute_dtype != tf.float32:
            return ops.cross_entropy(self(states, word_embeddings), labels)
        table, bias = self.cast(word_embeddings), self.cast(self.bias)
        return projected_cross_entropy(self._transform(states), table, bias, labels)

    def _transform(self, states: tf.Tensor) -> tf.Tensor:
        return self.norm(ops.activate(self.dense(states), self.config.hidden_act))  # [P, H]


class LinearHead(Layer):
    """`output_weights` of shape `[classes, H]` and `output_bias`, as in the original's classifiers."""

    def __init__(self, config: BertConfig, options: ModelOptions, scope: str, classes: int) -> None:
        super().__init__(config, options, scope)
        self.weights = self.random_weight("output_weights", [classes, config.hidden_size])
        self.bias = self.zero_weight("output_bias", classes)

    def __call__(self, states: tf.Tensor) -> tf.Tensor:
        """Float32 logits."""
        logits = self.matmul(states, self.weights, transpose_b=True)
        return tf.cast(logits, tf.float32) + tf.cast(self.bias, tf.float32)


class BertForPretraining(tf.Module):
    """The encoder with the masked-language head, which shares its embeddings, and the next-sentence head."""

    def __init__(self, config: BertConfig, options: ModelOptions | None = None) -> None:
        super().__init__()
        self.bert = BertModel(config, options)
        self.masked_language = MaskedLanguageHead(config, self.bert.options)
        self.next_sentence = LinearHead(config, self.bert.options, "cls/seq_relationship", 2)

    def __call__(self, batch: Batch, dropout_key: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """Logits for each masked position, `[P, vocabulary]`, and for each example, `[E, 2]`."""
        at_positions, pooled = self.bert.encode(batch, dropout_key)
        return self.masked_language(at_positions, self.bert.embeddings.words), self.next_sentence(pooled)

    def losses(self, batch: Batch, dropout_key: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """The cross-entropy of those logits with the batch's labels: `[P]` and `[E]`."""
        at_positions, pooled = self.bert.encode(batch, dropout_key)
        return (
            self.masked_language.losses(at_positions, self.bert.embeddings.words, batch.position_labels),
            ops.cross_entropy(self.next_sentence(pooled), batch.labels),
        )
