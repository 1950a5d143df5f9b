"""BERT's encoder, with its variables named as in Google's code. Shapes are those of `transformer.py`."""

import tensorflow as tf

from bert_recipe.data.batch import Batch, Grid
from bert_recipe.model import ops
from bert_recipe.model.bert.config import BertConfig
from bert_recipe.model.dropout import Key, dropout
from bert_recipe.model.layers import Dense, Layer, LayerNorm, ModelOptions
from bert_recipe.model.transformer import Attention, Encoder


class Embeddings(Layer):
    def __init__(self, config: BertConfig, options: ModelOptions) -> None:
        super().__init__(config, options, "bert/embeddings")
        size, self._dropout_rate = config.hidden_size, config.hidden_dropout_prob
        self.words = self.random_weight("word_embeddings", [config.vocab_size, size])
        self.segments = self.random_weight("token_type_embeddings", [config.type_vocab_size, size])
        self.positions = self.random_weight("position_embeddings", [config.max_position_embeddings, size])
        self.norm = LayerNorm(self)

    def __call__(
        self, token_ids: tf.Tensor, segment_ids: tf.Tensor, position_ids: tf.Tensor, key: Key
    ) -> tf.Tensor:
        lookups = ((self.words, token_ids), (self.segments, segment_ids), (self.positions, position_ids))
        # The tables are cast first, so that the gradients of a repeated id add up in float32.
        total = tf.add_n([tf.gather(tf.cast(table, tf.float32), ids) for table, ids in lookups])  # [T, H]
        return dropout(self.norm(total), self._dropout_rate, key, self.scope)


class ResidualOutput(Layer):
    """How both halves of a layer end: project, drop out, add the half's input, normalise."""

    def __init__(self, parent: Layer, name: str, inputs: int, dropout_rate: float) -> None:
        super().__init__(parent.config, parent.options, parent.scoped(name))
        self.dense = Dense(self, "dense", inputs, self.config.hidden_size)
        self.norm, self._dropout_rate = LayerNorm(self), dropout_rate

    def __call__(self, values: tf.Tensor, residual: tf.Tensor, key: Key) -> tf.Tensor:
        projected = dropout(self.dense(values), self._dropout_rate, key, self.scope)
        return self.norm(tf.cast(projected, tf.float32) + tf.cast(residual, tf.float32))


class EncoderLayer(Layer):
    def __init__(self, config: BertConfig, options: ModelOptions, number: int) -> None:
        super().__init__(config, options, f"bert/encoder/layer_{number}")
        size, inner = config.hidden_size, config.intermediate_size
        self.attention = Attention(self, "attention/self", config.attention_probs_dropout_prob)
        self.attention_output = ResidualOutput(self, "attention/output", size, config.hidden_dropout_prob)
        self.intermediate = Dense(self, "intermediate/dense", size, inner)
        self.output = ResidualOutput(self, "output", inner, config.hidden_dropout_prob)

    def __call__(self, tokens: tf.Tensor, grid: Grid, key: Key) -> tf.Tensor:
        return self._finish(tokens, self.attention(tokens, grid, tokens, grid, key), key)  # [T, H]

    def at_reads(self, tokens: tf.Tensor, batch: Batch, key: Key) -> tf.Tensor:
        """The output at `batch.read_tokens`. The other tokens give only their keys and values."""
        readers = tf.gather(tokens, batch.read_tokens)  # [P + E, H]
        return self._finish(
            readers, self.attention(readers, batch.read_grid, tokens, batch.token_grid, key), key
        )

    def _finish(self, inputs: tf.Tensor, context: tf.Tensor, key: Key) -> tf.Tensor:
        attended = self.attention_output(context, inputs, key)
        return self.output(ops.activate(self.intermediate(attended), self.config.hidden_act), attended, key)


class Pooler(Layer):
    def __init__(self, config: BertConfig, options: ModelOptions) -> None:
        super().__init__(config, options, "bert/pooler")
        self.dense = Dense(self, "dense", config.hidden_size, config.hidden_size)

    def __call__(self, first_tokens: tf.Tensor) -> tf.Tensor:
        return ops.activate(self.dense(first_tokens), "tanh")


class BertModel(Encoder):
    def __init__(self, config: BertConfig, options: ModelOptions | None = None, pooled: bool = True) -> None:
        options = options or ModelOptions()
        super().__init__(config, options, "bert")
        self.embeddings = Embeddings(config, options)
        self.layers = [EncoderLayer(config, options, number) for number in range(config.num_hidden_layers)]
        self.pooler = Pooler(config, options) if pooled else None
        self.task_dropout = config.hidden_dropout_prob
