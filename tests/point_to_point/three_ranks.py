"""The ranks' side of test_transfers.py. It ends with an unmatched call, and so with a failure."""

import os
import threading
from unittest import mock

import numpy as np
import tensorflow as tf

from bert_recipe import distributed
from bert_recipe.distributed import point_to_point, recv, send
from tests.point_to_point.cases import FLOATS, INTEGERS, PIPELINES
from tests.point_to_point.ranks import error_of, report

world = distributed.init()
rank = world.rank
WIDTH = 4
# One matrix for each rank, and a last one for where the ring closes.
WEIGHTS = [tf.Variable(matrix) for matrix in np.random.default_rng(0).normal(0, 0.5, (4, WIDTH, WIDTH))]


def layer(number, values):
    """Floats go through a matrix. The integer in the middle of a triple scales them."""
    if not isinstance(values, tuple):
        return tf.tanh(values @ tf.cast(WEIGHTS[number], values.dtype))
    first, factor, last = values
    return layer(number, last) * tf.cast(factor, last.dtype), factor + 1, layer(number, first)


def loss_of(values):
    """A gather, so that the gradient is sparse. Of a triple, the last tensor gets no gradient at all."""
    return tf.reduce_sum(tf.cast(tf.gather(tf.nest.flatten(values)[0], [0, 1, 1]), tf.float32) ** 2)


def whole(topology, inputs):
    for number in range(4 if topology == "ring" else 3):
        inputs = layer(number, inputs)
    return loss_of(inputs)


def split(topology, inputs):
    like = tf.nest.map_structure(lambda tensor: tensor.dtype, inputs)
    values = layer(rank, recv(rank - 1, like, after=WEIGHTS[rank]) if rank else inputs)
    if topology == "chain" and rank == 2:
        return loss_of(values)
    handle = send(values, (rank + 1) % 3)
    return loss_of(layer(3, recv(2, like, after=handle))) if topology == "ring" and rank == 0 else handle


def differentiate(forward, *arguments):
    with tf.GradientTape() as tape:
        loss = forward(*arguments)
    return {"loss": loss, "gradients": tape.gradient(loss, WEIGHTS)}


def compare_pipeline(topology, dtype, length, mode):
    def inputs(rows):
        first, last = tf.cast(np.random.default_rng(rows).normal(size=(2, rows, WIDTH)), dtype)
        return first if length == 1 else (first, tf.constant(1), last)

    def graph(function):
        spec = tf.TensorSpec([None, WIDTH], dtype)
        signature = [spec if length == 1 else (spec, tf.TensorSpec([], tf.int32), spec)]
        return tf.function(function, input_signature=signature, autograph=False)

    def step(values):
        return differentiate(forward, values)

    def forward(values):
        return split(topology, values)

    if mode == "function":
        step = graph(step)
    elif mode == "tape outside function":
        forward = graph(forward)
    return [
        {"split": step(inputs(rows)), "whole": differentiate(whole, topology, inputs(rows))}
        for rows in (2, 5, 3)
    ]


def describe(tensors):
    return [(tensor.dtype.name, tensor.shape.as_list(), tensor.numpy().tobytes().hex()) for tensor in tensors]


def carry(dtype):
    """Random bits, NaNs among them, as a matrix, a scalar and an empty tensor."""
    kind = tf.as_dtype(dtype)
    values = np.frombuffer(np.random.default_rng(1).bytes(600 * kind.size), kind.as_numpy_dtype)
    sent = tf.constant(values.reshape(20, 30)), tf.constant(values[0]), tf.zeros([0, 3], kind)
    if rank == 0:
        # The handle is dropped, and the receiver's graph has no inputs: neither may be optimised away.
        tf.function(lambda: (send(sent, 2), None)[1], autograph=False)()
    if rank == 2:
        return describe(tf.function(lambda: recv(0, (kind,) * 3), autograph=False)())
    return describe(sent)


def bytes_on_the_wire():
    with mock.patch.object(world.hvd, "broadcast", wraps=world.hvd.broadcast) as broadcast:
        values = tf.Variable(tf.ones([1000], tf.float16))
        with tf.GradientTape() as tape:
            loss = send(values, 1) if rank == 0 else tf.reduce_sum(recv(0, tf.float16, after=values))
        gradient = tape.gradient(loss, values)
    return [call.args[0].numpy().nbytes for call in broadcast.call_args_list], gradient.dtype.name


def independent_transfers():
    """The receiver returns the two gradients in one order, and the sender asks for them in the other."""
    variables = [tf.Variable(1.0), tf.Variable(1.0)]
    with tf.GradientTape(persistent=True) as tape:
        if rank == 0:
            losses = [send(variable, 1) for variable in variables]
        else:
            losses = [factor * recv(0, tf.float32, after=variables[n]) for n, factor in enumerate((2, 3))]
    return {str(n): tape.gradient(losses[n], variables[n]) for n in ((0, 1) if rank == 0 else (1, 0))}


def without_anchor():
    if rank == 1:
        return recv(0, tf.float64)
    return differentiate(send, WEIGHTS[0], 1)


def after_plain_init():
    with mock.patch.dict(point_to_point._process_sets, clear=True):
        send(1.0, 1 - rank)


def mistakes():
    def pair(*spec):
        return lambda: send(tf.ones([2], tf.float16), 1) if rank == 0 else recv(0, spec)

    actions = {
        "itself": lambda: send(1.0, rank),
        "no such rank": lambda: recv(3, tf.float32),
        "negative rank": lambda: send(1.0, -1),
        "tensor as rank": lambda: send(1.0, tf.constant(2)),
        "string": lambda: send("text", 2),
        "shape as like": lambda: recv(2, (2, 3)),
        "second init": distributed.init,
        "undeclared pair": after_plain_init,
        "both send": lambda: send(1.0, 1 - rank),
        "both receive": lambda: recv(1 - rank, tf.float32),
        "type": pair(tf.bfloat16),
        "shape": pair(tf.TensorSpec([3], tf.float16)),
        "length": pair(tf.float16, tf.float16),
        "in a function": tf.function(pair(tf.float32), autograph=False),
        "no anchor": without_anchor,
    }
    return {name: error_of(action) for name, action in actions.items()}


findings = {}
if rank < 2:  # First, so that everything else shows that a mistake leaves the link usable.
    findings |= {"mistakes": mistakes(), "wire": bytes_on_the_wire(), "independent": independent_transfers()}
findings["carried"] = {dtype: carry(dtype) for dtype in FLOATS + INTEGERS}
findings["pipelines"] = {str(case): compare_pipeline(*case) for case in PIPELINES}
report(rank, findings)

world.gather_json("reported")
# What init(stall_timeout_secs=2) sets. From the start, it would have cut off a rank that was only slow.
os.environ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] = "2"
if rank == 0:
    tf.function(lambda: send(1.0, 1), autograph=False)()
threading.Event().wait()
