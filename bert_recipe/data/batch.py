"""Packs examples into micro-batches.

A micro-batch holds its examples end to end in flat buffers. Dense layers run on those, so they spend almost
nothing on padding. Attention needs rows of equal width, which short examples share. A `Grid` says where each
entry of a buffer stands in the rows.

Shape legend, here and in the model:
    T  tokens                       R  attention rows
    P  positions that a task reads  S  width of a row, in tokens
    E  examples                     Q  width of a row, in reads (positions and `[CLS]`s)
"""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bert_recipe.data.dataset import Example

__all__ = ["Batch"]

Array = Any  # A NumPy array on the host, a tensor inside the step.
PADDING = -1
MAX_SHAPES = 4
_MIN_SAVING = 0.005  # A further shape must save this share of the work to be worth its compilation.
_MAX_EXAMPLES_PER_ROW = 8
_TENSOR_CORE_MULTIPLE = 8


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


def weightless(batch: Batch) -> Batch:
    """A micro-batch that adds nothing to any loss, for a rank that must run as many as the other ranks."""
    return batch._replace(
        position_weights=np.zeros_like(batch.position_weights),
        example_weights=np.zeros_like(batch.example_weights),
    )


class Group(NamedTuple):
    """The contents of one micro-batch, as rows of indices into a list of examples."""

    rows: list[list[int]]
    need: Shape  # The smallest buffers that would hold them.

    @property
    def indices(self) -> list[int]:
        """The examples in the order in which the micro-batch numbers them."""
        return [index for row in self.rows for index in row]


def _round_up(size: int) -> int:
    return size + -size % _TENSOR_CORE_MULTIPLE


@dataclasses.dataclass(frozen=True)
class Packer:
    """Turns a list of examples into micro-batches. The result depends on that list alone."""

    max_length: int
    max_positions: int
    shapes: tuple[Shape, ...]  # From the smallest to the largest.
    examples_per_row: int = 1

    @classmethod
    def padded(cls, max_length: int, max_positions: int, batch_size: int) -> "Packer":
        """One example a row and `batch_size` rows, at full length."""
        tokens, positions = _round_up(batch_size * max_length), _round_up(batch_size * max_positions)
        return cls(max_length, max_positions, (Shape(tokens, batch_size, positions, batch_size),))

    def fitted(self, samples: Sequence[Sequence[Example]], max_shapes: int = MAX_SHAPES) -> "Packer":
        """A packer that shares rows, with the shapes that waste least on lists like `samples`.

        No shape has more tokens, rows or positions than the largest of this packer.
        """
        limit = self.shapes[-1]._replace(examples=self.shapes[-1].rows * _MAX_EXAMPLES_PER_ROW)
        roomy = dataclasses.replace(self, shapes=(limit,), examples_per_row=_MAX_EXAMPLES_PER_ROW)
        needs = sorted(group.need for sample in samples for group in roomy.group(sample))
        any_row = Shape(self.max_length, 1, self.max_positions, min(_MAX_EXAMPLES_PER_ROW, len(samples[0])))
        envelopes = itertools.accumulate(needs, lambda a, b: Shape(*map(max, a, b)), initial=any_row)
        candidates = sorted(
            {e._replace(tokens=_round_up(e.tokens), positions=_round_up(e.positions)) for e in envelopes}
        )

        def work(shapes: list[Shape]) -> int:
            return sum(next(shape for shape in shapes if shape.holds(need)).tokens for need in needs)

        # The largest candidate holds everything. The others are added in the order of what they save.
        chosen = candidates[-1:]
        while len(chosen) < max_shapes:
            best = min((sorted({*chosen, candidate}) for candidate in candidates), key=work)
            if work(best) > (1 - _MIN_SAVING) * work(chosen):
                break
            chosen = best
        examples_per_row = min(_MAX_EXAMPLES_PER_ROW, chosen[-1].examples)
        return dataclasses.replace(self, shapes=tuple(chosen), examples_per_row=examples_per_row)

    def group(self, examples: Sequence[Example]) -> list[Group]:
        groups: list[Group] = []
        for row in self._fill_rows(examples):
            tokens = sum(len(examples[index].token_ids) for index in row)
            need = Shape(tokens, 1, sum(len(examples[index].positions) for index in row), len(row))
            joined = Shape(*map(sum, zip(groups[-1].need, need, strict=True))) if groups else None
            if joined and self.shapes[-1].holds(joined):
                groups[-1] = Group([*groups[-1].rows, row], joined)
            else:
                groups.append(Group([row], need))
        return groups

    def assemble(self, examples: Sequence[Example], group: Group) -> Batch:
        """Copies the examples of `group` into the smallest shape that holds them."""
        shape = next(shape for shape in self.shapes if shape.holds(group.need))
        reads = _round_up(self.max_positions + self.examples_per_row)
        label = np.asarray(examples[group.rows[0][0]].label)
        label_type = np.float32 if label.dtype.kind == "f" else np.int32
        batch = Batch(
            token_ids=np.zeros(shape.tokens, np.int32),
            segment_ids=np.zeros(shape.tokens, np.int32),
            position_ids=np.zeros(shape.tokens, np.int32),
            token_grid=_empty_grid(shape.tokens, shape.rows, _round_up(self.max_length)),
            read_tokens=np.zeros(shape.positions + shape.examples, np.int32),
            read_grid=_empty_grid(shape.positions + shape.examples, shape.rows, reads),
            position_labels=np.zeros(shape.positions, np.int32),
            position_examples=np.zeros(shape.positions, np.int32),
            position_weights=np.zeros(shape.positions, np.float32),
            labels=np.zeros((shape.examples, *label.shape), label_type),
            example_weights=np.zeros(shape.examples, np.float32),
        )
        first_token = first_position = number = 0
        for row, indices in enumerate(group.rows):
            token_column = read_column = 0
            for example in (examples[index] for index in indices):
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

    def batches(self, examples: Sequence[Example]) -> Iterator[Batch]:
        return (self.assemble(examples, group) for group in self.group(examples))

    def _fill_rows(self, examples: Sequence[Example]) -> list[list[int]]:
        """Best-fit decreasing: each example, longest first, goes to the fullest row that has room."""
        if self.examples_per_row == 1:
            return [[index] for index in range(len(examples))]
        rows: list[list[int]] = []
        vacancies: list[tuple[int, int, int]] = []  # Sorted (free tokens, free positions, row).
        for index in sorted(range(len(examples)), key=lambda index: -len(examples[index].token_ids)):
            tokens, positions = len(examples[index].token_ids), len(examples[index].positions)
            long_enough = range(bisect.bisect_left(vacancies, (tokens,)), len(vacancies))
            found = next((n for n in long_enough if vacancies[n][1] >= positions), None)
            if found is None:
                free_tokens, free_positions, row = self.max_length, self.max_positions, len(rows)
                rows.append([])
            else:
                free_tokens, free_positions, row = vacancies.pop(found)
            rows[row].append(index)
            if len(rows[row]) < self.examples_per_row:
                bisect.insort(vacancies, (free_tokens - tokens, free_positions - positions, row))
        return rows


def _empty_grid(entries: int, rows: int, width: int) -> Grid:
    return Grid(*(np.full(size, PADDING, np.int32) for size in ((rows, width), entries, (rows, width))))


def _place(grid: Grid, entries: np.ndarray, row: int, column: int, example: int) -> int:
    """Puts `entries` side by side from `column` on, and returns the next free column."""
    end = column + len(entries)
    grid.sources[row, column:end] = entries
    grid.sequence_ids[row, column:end] = example
    grid.slots[entries] = row * grid.sources.shape[1] + np.arange(column, end)
    return end
