"""Attention over rows of packed examples, in memory that grows with the length and not with its square.

Shapes are those of `bert_recipe.data.batch`, and:
    H  hidden size      N  attention heads      D  size of a head
A reader is a token whose output is needed. A column is a token's index in its row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from bert_recipe.data.batch import PADDING, Batch, Grid
from bert_recipe.model import ops
from bert_recipe.model.architecture import ModelConfig
from bert_recipe.model.dropout import Key, dropout
from bert_recipe.model.layers import Dense, Layer

# Far enough below any score for a probability of exactly 0, and finite so that an empty row has no NaN.
_HIDDEN_SCORE = -1e9
_LONGEST_WHOLE_ROW = 1024  # In longer rows, only one chunk of readers has its scores in memory at a time.
_READERS_PER_CHUNK = 256
_SMALLEST_BLOCK = 16

Window: TypeAlias = int | tf.Tensor | None


class _Side(NamedTuple):
    """The readers or the tokens of some rows. Each tensor has its entries along axis 2."""

    vectors: tf.Tensor  # [R, N, width, D], queries or keys
    sequence_ids: tf.Tensor  # [R, 1, width]
    columns: tf.Tensor  # [R or 1, 1, width]


class _HeadLayout:
    """Moves entries between a flat `[entries, H]` and a grid's `[R, N, width, D]`, in one gather."""

    def __init__(self, grid: Grid, config: ModelConfig, columns: tf.Tensor | None = None) -> None:
        heads, (rows, width) = config.num_attention_heads, tf.unstack(tf.shape(grid.sources))
        self._hidden_size, self.head_size = config.hidden_size, config.hidden_size // heads
        self._shape = [rows, heads, width, self.head_size]
        # Each entry is N pieces, one for each head. These are the grid's indices, counted in pieces.
        numbers, slots = tf.range(heads), tf.reshape(grid.slots, [-1, 1])
        self._sources = tf.reshape(tf.expand_dims(grid.sources, 1) * heads + numbers[:, None], [-1])
        self._slots = tf.reshape((slots // width * heads + numbers) * width + slots % width, [-1])
        self.window = next(iter(grid.window), None)
        self.sequence_ids = tf.expand_dims(grid.sequence_ids, 1)
        self.columns = tf.expand_dims(tf.range(width)[None] if columns is None else columns, 1)

    def to_rows(self, flat: tf.Tensor) -> tf.Tensor:
        moved = ops.rearrange(tf.reshape(flat, [-1, self.head_size]), self._sources, self._slots)
        return tf.reshape(moved, self._shape)

    def to_flat(self, rows: tf.Tensor) -> tf.Tensor:
        moved = ops.rearrange(tf.reshape(rows, [-1, self.head_size]), self._slots, self._sources)
        return tf.reshape(moved, [-1, self._hidden_size])


class Attention(Layer):
    """Each token attends to those of its own example, or only to those within `reach` columns of it.

    The grid's `window` may narrow that further. It only hides scores, so a new value needs no compilation.
    """

    def __init__(
        self, parent: Layer, name: str, reach: int | None = None, rotary_base: float | None = None
    ) -> None:
        super().__init__(parent.config, parent.options, parent.scoped(name))
        size, self._reach, self._rotary_base = self.config.hidden_size, reach, rotary_base
        self.query, self.key, self.value = (
            Dense(self, role, size, size) for role in ("query", "key", "value")
        )

    def __call__(self, tokens: tf.Tensor, grid: Grid, key: Key) -> tf.Tensor:
        layout = _HeadLayout(grid, self.config)
        return self._attend(tokens, layout, tokens, layout, key)  # [T, H]

    def at_reads(self, readers: tf.Tensor, tokens: tf.Tensor, batch: Batch, key: Key) -> tf.Tensor:
        """The output for `readers`, which are the `tokens` at `batch.read_tokens`."""
        grid, by_token = batch.token_grid, _HeadLayout(batch.token_grid, self.config)
        if self._block_size(by_token):  # Scattered readers cannot share a block of neighbours.
            return tf.gather(self(tokens, grid, key), batch.read_tokens)
        columns = tf.gather(grid.slots, batch.read_tokens) % tf.shape(grid.sources)[1]
        columns = tf.gather(columns, tf.maximum(batch.read_grid.sources, 0))  # [R, Q]
        by_reader = _HeadLayout(batch.read_grid, self.config, columns)
        return self._attend(readers, by_reader, tokens, by_token, key)  # [P + E, H]

    def _attend(
        self,
        readers: tf.Tensor,
        by_reader: _HeadLayout,
        tokens: tf.Tensor,
        by_token: _HeadLayout,
        key: Key,
    ) -> tf.Tensor:
        window = by_token.window
        queries = self._side(self.query(readers) * by_reader.head_size**-0.5, by_reader)
        keys, values = self._side(self.key(tokens), by_token), by_token.to_rows(self.value(tokens))
        if self._reach is not None:
            window = self._reach if window is None else tf.minimum(window, self._reach)
        if size := self._block_size(by_token):
            context = self._in_blocks(queries, keys, values, key, window, size)
        elif self._length(by_token) > _LONGEST_WHOLE_ROW:
            context = self._in_chunks(queries, keys, values, key, window)
        else:
            context = self._at_once(queries, keys, values, key, window)
        return by_reader.to_flat(context)

    def _length(self, layout: _HeadLayout) -> int:
        return layout.sequence_ids.shape[-1] or self.config.max_length  # A SavedModel takes any length.

    def _block_size(self, layout: _HeadLayout) -> int | None:
        """None for a global layer, and for rows so short that three blocks would save little."""
        size = None if self._reach is None else max(self._reach, _SMALLEST_BLOCK)
        return size if size and self._length(layout) > 4 * size else None

    def _side(self, flat: tf.Tensor, layout: _HeadLayout) -> _Side:
        vectors = layout.to_rows(flat)
        if self._rotary_base:
            vectors = _rotate(vectors, layout.columns, self._rotary_base)
        return _Side(vectors, layout.sequence_ids, layout.columns)

    def _at_once(self, queries: _Side, keys: _Side, values: tf.Tensor, key: Key, window: Window) -> tf.Tensor:
        scores = tf.cast(self.matmul(queries.vectors, keys.vectors, transpose_b=True), tf.float32)
        visible = tf.equal(queries.sequence_ids[..., None], keys.sequence_ids[..., None, :])
        if window is not None:
            visible &= tf.abs(queries.columns[..., None] - keys.columns[..., None, :]) <= window
        weights = tf.nn.softmax(scores + tf.where(visible, 0.0, _HIDDEN_SCORE))  # [R, N, Q, S]
        weights = dropout(self.cast(weights), self.config.attention_probs_dropout_prob, key, self.scope)
        return self.matmul(weights, values)

    def _in_blocks(
        self, queries: _Side, keys: _Side, values: tf.Tensor, key: Key, window: Window, size: int
    ) -> tf.Tensor:
        """A block of `size` tokens finds all that it can reach in itself and the two blocks beside it."""

        def with_neighbours(entries: tf.Tensor) -> tf.Tensor:
            blocks = _split(entries, size, margin=size)
            return tf.concat([blocks[:, :, :-2], blocks[:, :, 1:-1], blocks[:, :, 2:]], 3)

        blocks, nearby = _Side(*(_split(part, size) for part in queries)), _Side(*map(with_neighbours, keys))
        return _join(self._at_once(blocks, nearby, with_neighbours(values), key, window), queries.vectors)

    def _in_chunks(
        self, queries: _Side, keys: _Side, values: tf.Tensor, key: Key, window: Window
    ) -> tf.Tensor:
        """Keeps no scores for the backward pass, which computes each chunk's again."""
        width = _size(queries.vectors, 2)
        count = -(-width // _READERS_PER_CHUNK)
        size = -(-width // count)
        places = _split(queries.sequence_ids, size), _split(queries.columns, size)

        def attend(index: tf.Tensor, *vectors: tf.Tensor) -> tf.Tensor:
            chunk = _Side(vectors[0], *(tf.gather(part, index, axis=2) for part in places))
            # Dropout numbers the scores from 0 in each chunk, so each needs a key of its own.
            chunk_key = None if key is None else key + tf.cast(tf.stack([0, index]), tf.uint32)
            return self._at_once(chunk, keys._replace(vectors=vectors[1]), vectors[2], chunk_key, window)

        return _join(
            _map_chunks(attend, _split(queries.vectors, size), keys.vectors, values), queries.vectors
        )


def _map_chunks(
    attend: Callable[..., tf.Tensor], queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor
) -> tf.Tensor:
    """Loops `attend(index, chunk, keys, values)` over `queries` of shape `[R, N, chunks, size, D]`."""
    count = _size(queries, 2)

    def loop(step: Callable[..., tuple[Any, ...]], *totals: tf.Tensor) -> tuple[tf.Tensor, ...]:
        start = 0, tf.TensorArray(queries.dtype, count), *totals
        _, chunks, *sums = tf.while_loop(lambda index, *_: index < count, step, start, parallel_iterations=1)
        return tf.ensure_shape(tf.transpose(chunks.stack(), [1, 2, 0, 3, 4]), queries.shape), *sums

    @tf.custom_gradient
    def mapped(queries: tf.Tensor, *shared: tf.Tensor) -> tuple[tf.Tensor, ops.Gradient]:
        def forward(index: tf.Tensor, outputs: tf.TensorArray) -> tuple[Any, ...]:
            return index + 1, outputs.write(index, attend(index, tf.gather(queries, index, axis=2), *shared))

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            def backward(index: tf.Tensor, of_queries: tf.TensorArray, *totals: tf.Tensor) -> tuple[Any, ...]:
                inputs = [tf.gather(queries, index, axis=2), *map(tf.identity, shared)]
                with tf.GradientTape() as tape:
                    tape.watch(inputs)
                    output = attend(index, *inputs)
                of_chunk, *shares = tape.gradient(output, inputs, tf.gather(upstream, index, axis=2))
                sums = (
                    total + tf.cast(share, tf.float32) for total, share in zip(totals, shares, strict=True)
                )
                return index + 1, of_queries.write(index, of_chunk), *sums

            gradients = loop(backward, *(tf.zeros_like(part, tf.float32) for part in shared))
            return tuple(tf.cast(part, queries.dtype) for part in gradients)

        return tf.stop_gradient(loop(forward)[0]), gradient

    return mapped(queries, keys, values)


def _size(tensor: tf.Tensor, axis: int) -> Any:
    """A number if it is known while tracing, else a tensor."""
    return tensor.shape[axis] or tf.shape(tensor)[axis]


def _split(entries: tf.Tensor, size: int, margin: int = 0) -> tf.Tensor:
    """Turns axis 2 into pieces of `size`. Padding fills the last piece, and a `margin` at both ends."""
    width, rest = _size(entries, 2), entries.shape[3:]
    paddings = [[0, 0], [0, 0], [margin, margin + -width % size], *[[0, 0]] * len(rest)]
    padded = tf.pad(entries, paddings, constant_values=PADDING if entries.dtype.is_integer else 0)
    return tf.reshape(padded, [_size(entries, 0), _size(entries, 1), -1, size, *rest])


def _join(pieces: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.reshape(pieces, [_size(like, 0), like.shape[1], -1, like.shape[3]])[:, :, : _size(like, 2)]


def _rotate(vectors: tf.Tensor, columns: tf.Tensor, base: float) -> tf.Tensor:
    """Rotary positions (Su et al., 2021). Element `i` of each half of a vector makes one point to turn.

    A score depends only on the distance between two tokens, so columns serve as well as positions in an
    example. The angles are float64, or their rounding would depend on where an example lies in its row.
    """
    half = vectors.shape[-1] // 2
    angles = tf.cast(columns, tf.float64)[..., None, None] * base ** (-np.arange(half) / half)
    cosines, sines = (ops.barrier(tf.cast(wave(angles), tf.float32)) for wave in (tf.cos, tf.sin))
    shape = [_size(vectors, axis) for axis in range(3)]
    halves = tf.reshape(tf.cast(vectors, tf.float32), [*shape, 2, half])
    turned = halves * cosines + tf.reverse(halves, [3]) * (sines * [[-1.0], [1.0]])
    return tf.cast(tf.reshape(turned, [*shape, 2 * half]), vectors.dtype)
