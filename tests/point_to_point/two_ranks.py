"""The ranks' side of test_example.py. Two ranks need nothing more than a plain `hvd.init()`."""

import contextlib
import io
import sys

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

from bert_recipe import distributed
from bert_recipe.distributed.world import World
from bert_recipe.model.config import BertConfig
from bert_recipe.model.layers import ModelOptions, named_variables
from bert_recipe.optim import create_optimizer
from examples import model_parallel
from tests.point_to_point.ranks import error_of, report

hvd.init()
world = World(hvd)
config = BertConfig.from_json_file(f"{sys.argv[1]}/bert_config.json")


def overflow_on_rank_1():
    stage = model_parallel.Stage(config, ModelOptions(compute_dtype=tf.float16), world)
    variables = stage.trainable_variables

    def loss(batch, factor):
        """The second term reaches one variable of this rank, and nothing that is sent."""
        return stage.loss(batch, None) + factor * tf.cast(
            tf.reduce_sum(tf.cast(variables[0], tf.float16)), tf.float32
        )

    options = {"init_loss_scale": 1024, "replicated": False, "jit_compile": False}
    train_op = create_optimizer(loss, 1e-2, 10, 0, hvd, use_fp16=True, variables=variables, **options)
    batch, outcomes = next(model_parallel.batches(config.vocab_size)), []
    for factor in (1e6 * world.rank, 0.0):
        before = [variable.numpy() for variable in variables]
        updated = train_op(batch, factor).updated
        moved = not all(map(np.array_equal, before, variables))
        outcomes.append([bool(updated), moved, int(train_op.global_step), int(train_op.loss_scale)])
    return {"overflow": outcomes, "variables": list(named_variables(stage))}


with contextlib.redirect_stdout(io.StringIO()) as log:
    model_parallel.train(config, world, 10, use_fp16=False)
findings = {"log": log.getvalue(), **overflow_on_rank_1()}
if world.rank == 0:  # Rank 1 leaves meanwhile.
    findings["abandoned"] = error_of(lambda: distributed.recv(1, tf.float32))
report(world.rank, findings)
