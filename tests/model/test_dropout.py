"""The hash behind dropout must pass for independent draws."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from bert_recipe.model.dropout import dropout, dropout_key, keep_mask

SHAPE = (8, 128, 512)
FIVE_SIGMA = 5 / np.sqrt(np.prod(SHAPE))


def kept(key, site="site", rate=0.1):
    return dropout(tf.ones(SHAPE), rate, key, site).numpy() != 0


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_rate_and_scale(rate):
    values = dropout(tf.ones(SHAPE), rate, dropout_key(0), "site").numpy()
    assert (values == 0).mean() == pytest.approx(rate, abs=FIVE_SIGMA * np.sqrt(rate * (1 - rate)))
    np.testing.assert_allclose(np.unique(values), [0, 1 / (1 - rate)], rtol=1e-6)


@pytest.mark.parametrize("axis", range(3))
def test_neighbours_are_independent(axis):
    mask = kept(dropout_key(0))
    for shift in (1, 2, 3, 4, 7):
        assert correlation(mask, np.roll(mask, shift, axis)) < 1.5 * FIVE_SIGMA


def test_rows_and_columns_vary_as_binomials_do():
    mask = kept(dropout_key(0)).reshape(-1, SHAPE[-1])
    for axis in (0, 1):
        assert mask.sum(axis).var() == pytest.approx(mask.shape[axis] * 0.09, rel=0.25)


def test_each_counter_and_site_gives_another_mask():
    masks = [kept(dropout_key(*counters)) for counters in np.eye(5, 4, dtype=int)]
    masks.append(kept(dropout_key(0, 0, 0, 0), site="another"))
    for a, b in itertools.combinations(masks, 2):
        assert correlation(a, b) < FIVE_SIGMA
    np.testing.assert_array_equal(masks[4], kept(dropout_key(0, 0, 0, 0)))


@pytest.mark.parametrize("in_softmax", [False, True])
def test_the_masks_are_those_of_the_unsigned_hash_that_released_runs_drew(in_softmax):
    key = dropout_key(0) ^ dropout_key("site")
    words = (np.arange(6000, dtype=np.uint32) + key[0]) * np.uint32(0x9E3779B1)
    words = (words ^ words >> 16 ^ key[1]) * np.uint32(0x7FEB352D)
    expected = (words ^ words >> 15) * np.uint32(0x846CA68B) >= int(0.6 * 2**32)
    found = keep_mask(tf.ones((20, 300)), 0.6, dropout_key(0), "site", in_softmax)
    np.testing.assert_array_equal(found, expected.reshape(20, 300))
