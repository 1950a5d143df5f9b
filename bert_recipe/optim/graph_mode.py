"""A `TrainOp` as one op of a `tf.compat.v1` graph."""

from collections.abc import Sequence

import tensorflow as tf

from bert_recipe.distributed.world import World
from bert_recipe.optim.loss_scale import DynamicLossScale
from bert_recipe.optim.rules import AdamWeightDecayOptimizer
from bert_recipe.optim.train_op import TrainOp, UpdateOptions


def training_op(
    loss: tf.Tensor,
    variables: Sequence[tf.Variable],
    optimizer: AdamWeightDecayOptimizer,
    loss_scale: DynamicLossScale,
    world: World,
    options: UpdateOptions,
) -> tf.Operation:
    # A function cannot assign to TensorFlow 1's reference variables, so it works on stand-ins for them.
    originals = [tf.compat.v1.train.get_or_create_global_step(), *variables]
    workers = [
        _stand_in(variable) if variable.dtype != variable.dtype.base_dtype else variable
        for variable in originals
    ]
    pairs = [
        (original, worker)
        for original, worker in zip(originals, workers, strict=True)
        if original is not worker
    ]
    train_op = TrainOp(None, workers[1:], optimizer, loss_scale, workers[0], world, options)
    gradients = tf.gradients(tf.cast(loss, tf.float32) * loss_scale(), variables)

    @tf.function(autograph=False)
    def step() -> tf.Tensor:
        train_op.accumulate_gradients(gradients)
        return train_op.apply_if_due()

    # Waiting for the loss lets one `Session.run` fetch it as it was before the update.
    with tf.control_dependencies([loss, *(worker.assign(original) for original, worker in pairs)]):
        updated = step()
    with tf.control_dependencies([updated]):
        return tf.group(updated, *(original.assign(worker.read_value()) for original, worker in pairs))


def _stand_in(variable: tf.Variable) -> tf.Variable:
    # In no collection: it is assigned before each use, and does not belong in a checkpoint.
    zeros = tf.zeros(variable.shape, variable.dtype.base_dtype)
    return tf.compat.v1.Variable(
        zeros, trainable=False, collections=[], name=variable.op.name, use_resource=True
    )
