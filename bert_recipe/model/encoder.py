"""The BERT encoder (Devlin et al., 2019) on flat token buffers.

Shapes are those of `bert_recipe.data.batch`, and:
    H  hidden size      N  attention heads      D  size of a head
"""

import functools
from typing import NamedTuple

import tensorflow as tf

from bert_recipe.data.batch import PADDING, Batch, Grid
from bert_recipe.model import ops
from bert_recipe.model.config import BertConfig
from bert_recipe.model.dropout import dropout
from bert_recipe.model.layers import Dense, Layer, LayerNorm, ModelOptions

__all__ = ["BertModel", "BertOutput", "Embeddings", "EncoderLayer", "Pooler"]

# Far enough below any score for a probability of exactly 0, and finite so that an empty row has no NaN.
_HIDDEN_SCORE = -1e9


class Embeddings(Layer):
    def __init__(self, config: BertConfig, options: ModelOptions) -> None:
        super().__init__(config, options, "bert/embeddings")
        size = config.hidden_size
        self.words = self.random_weight("word_embeddings", [config.vocab_size, size])
        self.segments = self.random_weight("token_type_embeddings", [config.type_vocab_size, size])
        self.positions = self.random_weight("position_embeddings", [config.max_position_embeddings, size])
        self.norm = LayerNorm(config, options, self.scope)

    def __call__(
        self, token_ids: tf.Tensor, segment_ids: tf.Tensor, position_ids: tf.Tensor, key: tf.Tensor | None
    ) -> tf.Tensor:
        lookups = ((self.words, token_ids), (self.segments, segment_ids), (self.positions, position_ids))
        # The tables are widened first, so that the gradients of a repeated id add up in float32.
        total = tf.add_n([tf.gather(tf.cast(table, tf.float32), ids) for table, ids in lookups])  # [T, H]
        return dropout(self.norm(total), self.config.hidden_dropout_prob, key, self.scope)


class _HeadLayout:
    """Moves entries between a flat `[entries, H]` and a grid's `[R, N, width, D]`, in one gather."""

    def __init__(self, grid: Grid, config: BertConfig) -> None:
        count, (rows, width) = config.num_attention_heads, tf.unstack(tf.shape(grid.sources))
        self._hidden_size, self.head_size = config.hidden_size, config.hidden_size // count
        self._shape = [rows, count, width, self.head_size]
        # The grid's places, for each head's part of an entry. Padding stays negative.
        heads, slots = tf.range(count), tf.reshape(grid.slots, [-1, 1])
        self._sources = tf.reshape(tf.expand_dims(grid.sources, 1) * count + heads[:, None], [-1])
        self._slots = tf.reshape((slots // width * count + heads) * width + slots % width, [-1])

    def to_rows(self, flat: tf.Tensor) -> tf.Tensor:
        moved = ops.rearrange(tf.reshape(flat, [-1, self.head_size]), self._sources, self._slots)
        return tf.reshape(moved, self._shape)

    def to_flat(self, rows: tf.Tensor) -> tf.Tensor:
        moved = ops.rearrange(tf.reshape(rows, [-1, self.head_size]), self._slots, self._sources)
        return tf.reshape(moved, [-1, self._hidden_size])


class SelfAttention(Layer):
    def __init__(self, config: BertConfig, options: ModelOptions, scope: str) -> None:
        super().__init__(config, options, scope)
        size = config.hidden_size
        self.query = Dense(config, options, f"{scope}/query", size, size)
        self.key = Dense(config, options, f"{scope}/key", size, size)
        self.value = Dense(config, options, f"{scope}/value", size, size)

    def __call__(
        self,
        readers: tf.Tensor,
        reader_grid: Grid,
        tokens: tf.Tensor,
        token_grid: Grid,
        key: tf.Tensor | None,
    ) -> tf.Tensor:
        """Each of `readers` attends to the `tokens` of its own example."""
        by_reader = _HeadLayout(reader_grid, self.config)
        by_token = by_reader if token_grid is reader_grid else _HeadLayout(token_grid, self.config)
        queries = by_reader.to_rows(self.query(readers) * by_reader.head_size**-0.5)  # [R, N, Q, D]
        keys = by_token.to_rows(self.key(tokens))  # [R, N, S, D]
        values = by_token.to_rows(self.value(tokens))

        scores = tf.cast(self.matmul(queries, keys, transpose_b=True), tf.float32)  # [R, N, Q, S]
        visible = tf.equal(
            reader_grid.sequence_ids[:, None, :, None], token_grid.sequence_ids[:, None, None, :]
        )
        weights = tf.nn.softmax(scores + tf.where(visible, 0.0, _HIDDEN_SCORE))
        weights = dropout(self.cast(weights), self.config.attention_probs_dropout_prob, key, self.scope)
        return by_reader.to_flat(self.matmul(weights, values))


class ResidualOutput(Layer):
    """How both halves of a layer end: project, drop out, add the half's input, normalise."""

    def __init__(self, config: BertConfig, options: ModelOptions, scope: str, inputs: int) -> None:
        super().__init__(config, options, scope)
        self.dense = Dense(config, options, f"{scope}/dense", inputs, config.hidden_size)
        self.norm = LayerNorm(config, options, scope)

    def __call__(self, values: tf.Tensor, residual: tf.Tensor, key: tf.Tensor | None) -> tf.Tensor:
        projected = dropout(self.dense(values), self.config.hidden_dropout_prob, key, self.scope)
        return self.norm(tf.cast(projected, tf.float32) + tf.cast(residual, tf.float32))


class EncoderLayer(Layer):
    def __init__(self, config: BertConfig, options: ModelOptions, number: int) -> None:
        scope = f"bert/encoder/layer_{number}"
        super().__init__(config, options, scope)
        size, inner = config.hidden_size, config.intermediate_size
        self.attention = SelfAttention(config, options, f"{scope}/attention/self")
        self.attention_output = ResidualOutput(config, options, f"{scope}/attention/output", size)
        self.intermediate = Dense(config, options, f"{scope}/intermediate/dense", size, inner)
        self.output = ResidualOutput(config, options, f"{scope}/output", inner)

    def __call__(self, tokens: tf.Tensor, grid: Grid, key: tf.Tensor | None) -> tf.Tensor:
        return self._transform(tokens, grid, tokens, grid, key)  # [T, H]

    def at_reads(self, tokens: tf.Tensor, batch: Batch, key: tf.Tensor | None) -> tf.Tensor:
        """The output at `batch.read_tokens`. The other tokens give only their keys and values."""
        readers = tf.gather(tokens, batch.read_tokens)
        return self._transform(readers, batch.read_grid, tokens, batch.token_grid, key)  # [P + E, H]

    def _transform(
        self,
        readers: tf.Tensor,
        reader_grid: Grid,
        tokens: tf.Tensor,
        token_grid: Grid,
        key: tf.Tensor | None,
    ) -> tf.Tensor:
        context = self.attention(readers, reader_grid, tokens, token_grid, key)
        attended = self.attention_output(context, readers, key)
        return self.output(ops.activate(self.intermediate(attended), self.config.hidden_act), attended, key)


class Pooler(Layer):
    def __init__(self, config: BertConfig, options: ModelOptions) -> None:
        super().__init__(config, options, "bert/pooler")
        self.dense = Dense(config, options, f"{self.scope}/dense", config.hidden_size, config.hidden_size)

    def __call__(self, first_tokens: tf.Tensor) -> tf.Tensor:
        return ops.activate(self.dense(first_tokens), "tanh")


class BertOutput(NamedTuple):
    sequence_output: tf.Tensor  # [batch, length, H]
    pooled_output: tf.Tensor  # [batch, H]
    embedding_output: tf.Tensor  # [batch, length, H]
    all_encoder_layers: list[tf.Tensor]  # Each [batch, length, H]


class BertModel(Layer):
    """The encoder. Dropout is on exactly when a `dropout_key` is given."""

    def __init__(self, config: BertConfig, options: ModelOptions | None = None) -> None:
        options = options or ModelOptions()
        super().__init__(config, options, "bert")
        self.embeddings = Embeddings(config, options)
        self.layers = [EncoderLayer(config, options, number) for number in range(config.num_hidden_layers)]
        self.pooler = Pooler(config, options)

    def __call__(
        self,
        input_ids: tf.Tensor,
        input_mask: tf.Tensor | None = None,
        token_type_ids: tf.Tensor | None = None,
        *,
        dropout_key: tf.Tensor | None = None,
    ) -> BertOutput:
        """Every layer's output for padded `[batch, length]` inputs. At padding it has no meaning."""
        input_ids = tf.convert_to_tensor(input_ids)
        shape = tf.shape(input_ids)
        input_mask = tf.ones_like(input_ids) if input_mask is None else input_mask
        token_type_ids = tf.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        places = tf.range(tf.size(input_ids))
        grid = Grid(tf.reshape(places, shape), places, tf.where(tf.cast(input_mask, tf.bool), 0, PADDING))

        flat_ids = tf.reshape(input_ids, [-1]), tf.reshape(token_type_ids, [-1]), places % shape[1]
        states = [self.embeddings(*flat_ids, dropout_key)]
        for layer in self.layers:
            states.append(layer(states[-1], grid, dropout_key))
        states = [tf.reshape(state, [shape[0], shape[1], self.config.hidden_size]) for state in states]
        return BertOutput(states[-1], self.pooler(states[-1][:, 0]), states[0], states[1:])

    def encode(self, batch: Batch, dropout_key: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """The final states at a packed batch's positions, `[P, H]`, and its pooled outputs, `[E, H]`."""
        stages = [
            functools.partial(layer, grid=batch.token_grid, key=dropout_key) for layer in self.layers[:-1]
        ]
        stages.append(functools.partial(self.layers[-1].at_reads, batch=batch, key=dropout_key))
        states = self.embeddings(batch.token_ids, batch.segment_ids, batch.position_ids, dropout_key)
        for stage in stages:
            states = (tf.recompute_grad(stage) if self.options.recompute_activations else stage)(states)
        positions = tf.shape(batch.position_labels)[0]
        return states[:positions], self.pooler(states[positions:])
