"""The work that pre-training needs, by which every contender's share of the peak is counted."""

import numpy as np
from numpy.typing import ArrayLike

from bert_recipe.model.config import BertConfig


def useful_flops(config: BertConfig, tokens: ArrayLike, masked: ArrayLike) -> float:
    """Of a mean sequence, forward and backward: no padding, and the last layer only where it is read."""
    size, tokens, masked = config.hidden_size, np.asarray(tokens), np.asarray(masked)
    per_reader = 2 * size * size + 2 * size * config.intermediate_size + 2 * size * tokens
    readers = (config.num_hidden_layers - 1) * tokens + masked + 1
    keys_and_values = config.num_hidden_layers * tokens * 2 * size * size
    vocabulary = masked * size * (size + config.vocab_size)
    return 6 * float(np.mean(readers * per_reader + keys_and_values + vocabulary))
