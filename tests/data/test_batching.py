"""The order of examples, and their packing into micro-batches."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bert_recipe.data.order import ShuffledOrder
from bert_recipe.data.packing import Packer
from tests import synthetic


def indices(order, start, count):
    return [index for index, _ in order.span(start, count)]


@pytest.mark.parametrize("size", [1, 63, 64, 65, 16384, 16385, 40001])
def test_each_epoch_holds_each_example_once(size):
    stream = list(ShuffledOrder(size, 7).span(0, 3 * size))
    for epoch in range(3):
        assert sorted(stream[epoch * size : (epoch + 1) * size]) == [(index, epoch) for index in range(size)]


def test_any_place_is_reached_directly():
    stream = indices(ShuffledOrder(40001, 7), 0, 90000)
    for start in (89000, 16380, 39999):
        assert indices(ShuffledOrder(40001, 7), start, 10) == stream[start : start + 10]
    assert len(set(indices(ShuffledOrder(10**8, 7), 10**12, 100))) == 100


def test_the_stream_is_well_mixed_and_follows_the_seed():
    first = indices(ShuffledOrder(10**6, 7), 0, 256)
    assert len({index // 64 for index in first}) > 130
    assert np.histogram(first, 4, (0, 10**6))[0].min() > 30
    assert first != indices(ShuffledOrder(10**6, 8), 0, 256)
    assert first != indices(ShuffledOrder(10**6, 7), 10**6, 256)


def test_the_stream_that_checkpoints_point_into_is_fixed():
    assert indices(ShuffledOrder(100000, 12345), 123456, 4) == [47629, 5122, 34631, 48955]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 99),
    batch_size=st.integers(1, 6),
    count=st.integers(1, 30),
    sampled_length=st.sampled_from([8, 32]),
)
def test_packing_keeps_every_example_within_the_padded_size(seed, batch_size, count, sampled_length):
    padded = Packer.padded(32, 5, batch_size)
    packer = padded.fitted([synthetic.make_examples(count, sampled_length, seed=(seed, n)) for n in range(4)])
    assert len(packer.shapes) <= 4
    assert padded.shapes[0]._replace(examples=8 * batch_size).holds(packer.shapes[-1])

    examples = synthetic.make_examples(count, seed=seed)
    groups = packer.group(examples)
    assert sorted(index for group in groups for index in group.indices) == list(range(count))
    for group in groups:
        batch = packer.assemble(examples, group)
        assert batch.example_weights.sum() == len(group.indices)
        for number, example in enumerate(examples[index] for index in group.indices):
            tokens = batch.token_grid.sources[batch.token_grid.sequence_ids == number]
            assert batch.token_ids[tokens].tolist() == example.token_ids.tolist()
            assert batch.position_ids[tokens].tolist() == list(range(len(tokens)))
            reads = batch.read_grid.sources[batch.read_grid.sequence_ids == number]
            assert batch.position_ids[batch.read_tokens[reads]].tolist() == [*example.positions, 0]
            assert batch.position_labels[reads[:-1]].tolist() == example.position_labels.tolist()
            assert batch.labels[number] == example.label


def test_fitted_shapes_waste_little():
    samples = [synthetic.make_examples(16, 128, 20, seed=seed) for seed in range(96)]
    packer = Packer.padded(128, 20, 16).fitted(samples[:64])
    computed = sum(len(batch.token_ids) for sample in samples[64:] for batch in packer.batches(sample))
    assert computed < 1.2 * sum(len(example.token_ids) for sample in samples[64:] for example in sample)
