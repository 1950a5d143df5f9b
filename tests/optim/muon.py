"""A few Muon updates of small tensors, with the same gradients on any number of ranks."""

import numpy as np
import tensorflow as tf

from optimization import create_optimizer
from tests.optim.linear import linear_loss

SHAPES = {"tall": (24, 8), "wide": (8, 12), "square": (6, 6), "word_embeddings": (9, 4), "bias": (5,)}
RATE, DECAY, STEPS = 0.02, 0.1, 4


def draw(seed):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in SHAPES.values()]


INITIAL, GRADIENTS = draw(100), [draw(step) for step in range(STEPS)]


def train(hvd=None, overflow_at=None, dtype=tf.float32, **options):
    variables = [
        tf.Variable(tf.cast(value, dtype), name=name) for name, value in zip(SHAPES, INITIAL, strict=True)
    ]
    options |= {"optimizer_type": "muon", "schedule": RATE, "weight_decay_rate": DECAY, "clip_norm": None}
    train_op = create_optimizer(linear_loss(variables), 0, 1, 0, hvd, variables=variables, **options)
    offset = 2 * hvd.rank() - 1 if hvd else 0  # It cancels over two ranks.
    for step, gradients in enumerate(GRADIENTS):
        if step == overflow_at:
            assert not train_op(*(gradient * np.inf for gradient in gradients)).updated
        assert train_op(*(gradient + offset for gradient in gradients)).updated
    return [parameter.master.numpy() for parameter in train_op.parameters]
