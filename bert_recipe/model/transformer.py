"""What all encoders share: attention over packed examples, and the pass through the layers.

Shapes are those of `bert_recipe.data.batch`, and:
    H  hidden size      N  attention heads      D  size of a head
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from bert_recipe.data.batch import PADDING, Batch, Grid
from bert_recipe.model import ops
from bert_recipe.model.architecture import ModelConfig
from bert_recipe.model.dropout import Key, dropout
from bert_recipe.model.layers import Dense, Layer

# Far enough below any score for a probability of exactly 0, and finite so that an empty row has no NaN.
_HIDDEN_SCORE = -1e9


class _HeadLayout:
    """Moves entries between a flat `[entries, H]` and a grid's `[R, N, width, D]`, in one gather."""

    def __init__(self, grid: Grid, config: ModelConfig) -> None:
        heads, (rows, width) = config.num_attention_heads, tf.unstack(tf.shape(grid.sources))
        self._hidden_size, self.head_size = config.hidden_size, config.hidden_size // heads
        self._shape = [rows, heads, width, self.head_size]
        # Each entry is N pieces, one for each head. These are the grid's indices, counted in pieces.
        numbers, slots = tf.range(heads), tf.reshape(grid.slots, [-1, 1])
        self._sources = tf.reshape(tf.expand_dims(grid.sources, 1) * heads + numbers[:, None], [-1])
        self._slots = tf.reshape((slots // width * heads + numbers) * width + slots % width, [-1])

    def to_rows(self, flat: tf.Tensor) -> tf.Tensor:
        moved = ops.rearrange(tf.reshape(flat, [-1, self.head_size]), self._sources, self._slots)
        return tf.reshape(moved, self._shape)

    def to_flat(self, rows: tf.Tensor) -> tf.Tensor:
        moved = ops.rearrange(tf.reshape(rows, [-1, self.head_size]), self._slots, self._sources)
        return tf.reshape(moved, [-1, self._hidden_size])


class Attention(Layer):
    def __init__(self, parent: Layer, name: str, dropout_rate: float) -> None:
        super().__init__(parent.config, parent.options, parent.scoped(name))
        size, self._dropout_rate = self.config.hidden_size, dropout_rate
        self.query, self.key, self.value = (
            Dense(self, role, size, size) for role in ("query", "key", "value")
        )

    def __call__(
        self, readers: tf.Tensor, reader_grid: Grid, tokens: tf.Tensor, token_grid: Grid, key: Key
    ) -> tf.Tensor:
        """Each of `readers`, which are some or all of the `tokens`, attends to those of its own example."""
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
        weights = dropout(self.cast(weights), self._dropout_rate, key, self.scope)
        return by_reader.to_flat(self.matmul(weights, values))


class BertOutput(NamedTuple):
    sequence_output: tf.Tensor  # [batch, length, H]
    pooled_output: tf.Tensor | None  # [batch, H]
    embedding_output: tf.Tensor  # [batch, length, H]
    all_encoder_layers: list[tf.Tensor]  # Each [batch, length, H]


class Encoder(Layer):
    """An architecture's subclass builds the parts below. Dropout is on exactly when a key is given."""

    embeddings: (
        Any  # Called with ids of tokens, segments and positions. Its `words` are the vocabulary's rows.
    )
    layers: list[
        Any
    ]  # Each is called on all tokens. Its `at_reads` gives only the states that a batch reads.
    pooler: Callable[[tf.Tensor], tf.Tensor] | None  # Sums up an example from the state of its first token.
    task_dropout: float  # The rate under a fine-tuning head.

    def __call__(
        self,
        input_ids: tf.Tensor,
        input_mask: tf.Tensor | None = None,
        token_type_ids: tf.Tensor | None = None,
        *,
        dropout_key: Key = None,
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
        return BertOutput(states[-1], self.pooler and self.pooler(states[-1][:, 0]), states[0], states[1:])

    def encode(self, batch: Batch, dropout_key: Key = None) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The final states at a packed batch's positions, `[P, H]`, and its pooled outputs, `[E, H]`."""
        stages = [
            functools.partial(layer, grid=batch.token_grid, key=dropout_key) for layer in self.layers[:-1]
        ]
        stages.append(functools.partial(self.layers[-1].at_reads, batch=batch, key=dropout_key))
        states = self.embeddings(batch.token_ids, batch.segment_ids, batch.position_ids, dropout_key)
        for stage in stages:
            states = (tf.recompute_grad(stage) if self.options.recompute_activations else stage)(states)
        positions = tf.shape(batch.position_labels)[0]
        return states[:positions], self.pooler and self.pooler(states[positions:])
