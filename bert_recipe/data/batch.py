"""A micro-batch: examples end to end in flat buffers, and their places in the rows that attention uses.

Shape legend, here and in the model:
    T  tokens                       R  attention rows
    P  positions that a task reads  S  width of a row, in tokens
    E  examples                     Q  width of a row, in reads (positions and `[CLS]`s)
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bert_recipe.data.dataset import Example

__all__ = ["Batch"]

Array = Any  # A NumPy array on the host, a tensor inside the step.
PADDING = -1


class Shape(NamedTuple):
    """The sizes of a micro-batch's buffers. Each distinct shape costs a compilation."""

    tokens: int
    rows: int
    positions: int
    examples: int

    def holds(self, other: "Shape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class Grid(NamedTuple):
    """Where the entries of a flat buffer stand in the attention rows. `PADDING` marks what is empty."""

    sources: Array  # [R, width] the entry in each slot
    slots: Array  # [entries] the slot of each entry, counted row by row
    sequence_ids: Array  # [R, width] the example in each slot


class Batch(NamedTuple):
    token_ids: Array  # [T]
    segment_ids: Array  # [T]
    position_ids: Array  # [T]
    token_grid: Grid  # T entries in [R, S]
    read_tokens: Array  # [P + E] the tokens whose final states are needed: the positions, then each [CLS]
    read_grid: Grid  # P + E entries in [R, Q]
    position_labels: Array  # [P]
    position_examples: Array  # [P] the example that each position belongs to
    position_weights: Array  # [P] 0 for padding
    labels: Array  # [E, ...]
    example_weights: Array  # [E] 0 for padding


def _empty_grid(entries: int, rows: int, width: int) -> Grid:
    return Grid(*(np.full(size, PADDING, np.int32) for size in ((rows, width), entries, (rows, width))))


def _place(grid: Grid, entries: np.ndarray, row: int, column: int, example: int) -> int:
    """Puts `entries` side by side from `column` on, and returns the next free column."""
    end = column + len(entries)
    grid.sources[row, column:end] = entries
    grid.sequence_ids[row, column:end] = example
    grid.slots[entries] = row * grid.sources.shape[1] + np.arange(column, end)
    return end


def assemble(rows: Sequence[Sequence[Example]], shape: Shape, length: int, reads: int) -> Batch:
    """Lays out `rows` of examples, each row at most `length` tokens and `reads` reads wide."""
    label = np.asarray(rows[0][0].label)
    label_type = np.float32 if label.dtype.kind == "f" else np.int32
    batch = Batch(
        token_ids=np.zeros(shape.tokens, np.int32),
        segment_ids=np.zeros(shape.tokens, np.int32),
        position_ids=np.zeros(shape.tokens, np.int32),
        token_grid=_empty_grid(shape.tokens, shape.rows, length),
        read_tokens=np.zeros(shape.positions + shape.examples, np.int32),
        read_grid=_empty_grid(shape.positions + shape.examples, shape.rows, reads),
        position_labels=np.zeros(shape.positions, np.int32),
        position_examples=np.zeros(shape.positions, np.int32),
        position_weights=np.zeros(shape.positions, np.float32),
        labels=np.zeros((shape.examples, *label.shape), label_type),
        example_weights=np.zeros(shape.examples, np.float32),
    )
    first_token = first_position = number = 0
    for row, examples in enumerate(rows):
        token_column = read_column = 0
        for example in examples:
            tokens = first_token + np.arange(len(example.token_ids))
            batch.token_ids[tokens] = example.token_ids
            batch.segment_ids[tokens] = example.segment_ids
            batch.position_ids[tokens] = tokens - first_token
            token_column = _place(batch.token_grid, tokens, row, token_column, number)

            positions = first_position + np.arange(len(example.positions))
            batch.position_labels[positions] = example.position_labels
            batch.position_examples[positions] = number
            batch.position_weights[positions] = 1
            batch.labels[number] = example.label
            batch.example_weights[number] = 1

            entries = np.append(positions, shape.positions + number)
            batch.read_tokens[entries] = first_token + np.append(example.positions, 0)
            read_column = _place(batch.read_grid, entries, row, read_column, number)

            first_token += len(tokens)
            first_position += len(positions)
            number += 1
    return batch


def weightless(batch: Batch) -> Batch:
    """A micro-batch that adds nothing to any loss, for a rank that has to keep step with the others."""
    return batch._replace(
        position_weights=np.zeros_like(batch.position_weights),
        example_weights=np.zeros_like(batch.example_weights),
    )
