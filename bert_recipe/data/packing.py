"""Groups examples into attention rows, and rows into micro-batches of a few shapes.

Dense layers run on the flat token buffer, so they pay only for its rounding. Attention runs on rows, which
short examples share. No micro-batch is larger than the padded one in tokens, rows or positions.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bert_recipe.data.batch import Batch, Shape, assemble
from bert_recipe.data.dataset import Example

__all__ = ["Packer"]

_TENSOR_CORE_MULTIPLE = 8
_MAX_EXAMPLES_PER_ROW = 8
MAX_SHAPES = 4
# A further shape must save this share of the work to be worth its compilation.
_MIN_SAVING = 0.005


class Group(NamedTuple):
    """The contents of one micro-batch, as rows of indices into a list of examples."""

    rows: list[list[int]]
    need: Shape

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
    shapes: tuple[Shape, ...]  # Each holds all those before it.
    examples_per_row: int = 1

    @classmethod
    def padded(cls, max_length: int, max_positions: int, batch_size: int) -> "Packer":
        """One example a row and `batch_size` rows, at full length."""
        tokens, positions = _round_up(batch_size * max_length), _round_up(batch_size * max_positions)
        return cls(max_length, max_positions, (Shape(tokens, batch_size, positions, batch_size),))

    def fitted(self, samples: Sequence[Sequence[Example]], max_shapes: int = MAX_SHAPES) -> "Packer":
        """A packer that shares rows, with the shapes that waste least on lists like `samples`."""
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
        shape = next(shape for shape in self.shapes if shape.holds(group.need))
        rows = [[examples[index] for index in row] for row in group.rows]
        reads = _round_up(self.max_positions + self.examples_per_row)
        return assemble(rows, shape, _round_up(self.max_length), reads)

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
