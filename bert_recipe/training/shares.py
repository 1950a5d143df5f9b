"""This rank's share of each global batch, read and packed ahead of the loop."""

import concurrent.futures
import time
from typing import NamedTuple

from bert_recipe.data.batch import Batch
from bert_recipe.data.dataset import Dataset, Example
from bert_recipe.data.order import ShuffledOrder
from bert_recipe.data.packing import Packer
from bert_recipe.training.config import TrainingConfig
from bert_recipe.training.plan import Plan

# Shapes are fitted to this many shares from the start of the stream, or to about this many examples.
_SAMPLE_SHARES = 64
_SAMPLE_EXAMPLES = 4096


class Share(NamedTuple):
    micro_batches: list[Batch]
    tokens: int
    positions: int


class Shares:
    """A rank takes one contiguous slice of each global batch, so ranks seldom read the same blocks."""

    def __init__(self, data: Dataset, config: TrainingConfig, plan: Plan, rank: int) -> None:
        self._data = data
        self._order = ShuffledOrder(len(data), config.seed)
        self._stride = plan.global_batch_size
        self._size = plan.global_batch_size // plan.ranks
        self._offset = rank * self._size
        self._packer = Packer.padded(data.max_length, data.max_positions, config.train_batch_size)
        # The sample also finds most faults of the data before the first step.
        count = max(1, min(_SAMPLE_SHARES, _SAMPLE_EXAMPLES // self._size))
        samples = [self._read(number * self._size) for number in range(count)]
        if config.pack_sequences:
            self._packer = self._packer.fitted(samples, config.max_batch_shapes)
        self._reader = concurrent.futures.ThreadPoolExecutor(1, "reader")
        self._ahead: dict[int, concurrent.futures.Future[Share]] = {}
        self.seconds_waited = 0.0

    def at(self, examples_drawn: int) -> Share:
        """The share of the global batch that starts after `examples_drawn` examples."""
        started = time.perf_counter()
        self._ahead = {
            start: self._ahead.get(start) or self._reader.submit(self._prepare, start)
            for start in (examples_drawn, examples_drawn + self._stride)
        }
        share = self._ahead[examples_drawn].result()
        self.seconds_waited += time.perf_counter() - started
        return share

    def _read(self, start: int) -> list[Example]:
        return [self._data.read(index, epoch) for index, epoch in self._order.span(start, self._size)]

    def _prepare(self, examples_drawn: int) -> Share:
        examples = self._read(examples_drawn + self._offset)
        return Share(
            micro_batches=list(self._packer.batches(examples)),
            tokens=sum(len(example.token_ids) for example in examples),
            positions=sum(len(example.positions) for example in examples),
        )
