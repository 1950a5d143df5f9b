"""Runs on each of two ranks, and writes what it saw for `test_ranks.py` to judge."""

import json
import sys
from pathlib import Path

import horovod.tensorflow as hvd
import numpy as np

from tests.optim.linear import one_tensor, received


def overflow_on_one_rank(post):
    options = {"num_accumulation_steps": 4, "allreduce_post_accumulation": post, "init_loss_scale": 1024}
    variable, train_op = one_tensor([1.0], hvd=hvd, use_fp16=True, **options)
    seen = []
    for window in range(2):
        for micro_batch in range(4):
            result = train_op(
                [np.inf if (window, micro_batch, hvd.rank()) == (0, 1, 1) else 0.25 * (1 + hvd.rank())]
            )
        seen.append(
            [
                bool(result.updated),
                int(train_op.global_step),
                float(train_op.loss_scale),
                float(received(train_op)[0]),
            ]
        )
    return {"windows": seen, "weight": float(variable[0])}


def mean_of(gradient, steps=1, **options):
    _, train_op = one_tensor([1.0], hvd=hvd, clip_norm=None, num_accumulation_steps=steps, **options)
    for _ in range(steps):
        train_op([gradient])
    return [train_op.wire_dtype.name, float(received(train_op)[0])]


if __name__ == "__main__":
    hvd.init()
    uneven = 1 + 2**-15 * hvd.rank()
    results = {
        "overflow, reduced each time": overflow_on_one_rank(post=False),
        "overflow, reduced once": overflow_on_one_rank(post=True),
        "large": mean_of(40000.0, use_fp16=True, init_loss_scale=1),
        "small": mean_of(1e-8, use_fp16=True, init_loss_scale=2**16),
        "small, long window": mean_of(1e-8, steps=128, use_fp16=True, init_loss_scale=2**16),
        "small, no loss scale": mean_of(1e-10, allreduce_dtype="float16"),
        "large, no loss scale": mean_of(1e6, allreduce_dtype="float16"),
        "default": mean_of(uneven),
        "float16": mean_of(uneven, manual_fp16=True, init_loss_scale=1),
        "float64": mean_of(uneven, use_fp16=True, init_loss_scale=1, allreduce_dtype="float64"),
    }
    Path(sys.argv[1], f"{hvd.rank()}.json").write_text(json.dumps(results))
