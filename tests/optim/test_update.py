"""`create_optimizer` in one process: windows, clipping, skips, masters, and the models that it accepts."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from bert_recipe import UserError
from bert_recipe.optim.reduction import plan_buckets
from optimization import LAMBOptimizer, create_optimizer
from tests.optim.linear import linear_loss, one_tensor, received


def test_forty_micro_batches_make_exactly_ten_updates():
    variable, train_op = one_tensor([1.0], num_accumulation_steps=4)
    for call in range(1, 41):
        before = variable.numpy()
        updated = bool(train_op([1.0]).updated)
        assert (updated, int(train_op.global_step)) == (call % 4 == 0, call // 4)
        assert (variable.numpy() != before).all() == updated


def test_first_lamb_update_counts_from_one():
    variable, train_op = one_tensor([3.0, 4.0], optimizer_type="LAMB", beta_1=0.9)
    assert isinstance(train_op.optimizer, LAMBOptimizer)
    train_op([0.6, -0.8])
    direction = np.array([1 + 0.03, -1 + 0.04])  # Corrected at t = 1, Adam's step is the gradient's sign.
    np.testing.assert_allclose(variable, [3, 4] - 0.1 * 5 * direction / np.linalg.norm(direction), rtol=1e-5)


def test_the_sum_is_clipped_and_not_its_parts():
    _, train_op = one_tensor([0.0, 0.0], num_accumulation_steps=2)
    train_op([6.0, 0.0])
    train_op([0.0, 2.0])
    np.testing.assert_allclose(received(train_op), [0.9487, 0.3162], atol=1e-4)


def test_weights_give_the_gradient_of_the_joint_batch():
    _, train_op = one_tensor([0.0], clip_norm=None)
    train_op.accumulate([10.0], weight=1 / 20)
    train_op.accumulate([2.0], weight=19 / 20)
    assert float(train_op.apply().grad_norm) == pytest.approx(2.4)
    np.testing.assert_allclose(received(train_op), [2.4], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({}, [1, 1, 1, 1]),
        ({"clip_gradient": 1.0}, [1, 1, 1, 1]),
        ({"use_fp16": True}, [8, 4, 4, 4]),
        ({"manual_fp16": True}, [16, 8, 8, 4]),
    ],
)
def test_a_skip_changes_nothing_but_the_scale(options, scales):
    variable, train_op = one_tensor([1.0], init_loss_scale=16, loss_scale_floor=4, **options)
    train_op([0.5])
    before = variable.numpy(), train_op.parameters[0].v.numpy()
    for scale, bad in zip(scales, (np.inf, np.nan, -np.inf, np.nan), strict=True):
        assert not train_op([bad]).updated
        assert (float(train_op.loss_scale), int(train_op.global_step)) == (scale, 1)
    np.testing.assert_array_equal(before, (variable, train_op.parameters[0].v))
    assert int(train_op.skipped_updates) == 4
    assert train_op([0.25]).updated
    assert received(train_op) == [0.25]


def test_tiny_updates_build_up_in_the_master():
    variable, train_op = one_tensor(
        [1.0],
        tf.float16,
        rate=1e-5,
        manual_fp16=True,
        init_loss_scale=128,
        beta_2=0.0,
        weight_decay_rate=0,
        decay_power=0,
    )
    master = train_op.parameters[0].master
    train_op([0.5])
    assert (master.dtype, variable.numpy()) == (tf.float32, 1)
    assert master.numpy() == pytest.approx(1 - 1e-5, abs=1e-7)
    for _ in range(49):
        train_op([0.5])
    assert variable.numpy() == master.numpy().astype(np.float16) == np.float16(1 - 5e-4) != 1


def test_weights_loaded_into_the_model_replace_the_masters():
    variable, train_op = one_tensor([1.0], tf.float16, rate=1e-3, manual_fp16=True, init_loss_scale=8)
    variable.assign([5.0])
    train_op([0.5])
    assert train_op.parameters[0].master.numpy() == pytest.approx(5, abs=0.05)


def test_float32_has_no_second_copy_and_float16_must_be_declared():
    variable, train_op = one_tensor([1.0], manual_fp16=True)
    assert train_op.parameters[0].master is variable
    with pytest.raises(UserError, match="manual_fp16=True"):
        one_tensor([1.0], tf.float16)


def test_every_group_size_gives_the_same_weights():
    rng = np.random.default_rng(0)
    shapes = [(256, 256), (3,), (256, 256), (3,), (2,)]
    initial, *steps = ([rng.normal(size=shape).astype(np.float32) for shape in shapes] for _ in range(4))
    results = []
    for size in (None, 2, 1):
        variables = [tf.Variable(value, name="bias" if value.ndim == 1 else "kernel") for value in initial]
        train_op = create_optimizer(
            linear_loss(variables), 0.1, 10, 0, optimizer_type="lamb", variables=variables, aggregate_num=size
        )
        for gradients in steps:
            train_op(*gradients)
        results.append(np.concatenate([variable.numpy().ravel() for variable in variables]))
    assert not np.allclose(results[0], np.concatenate([value.ravel() for value in initial]))
    np.testing.assert_allclose(results[1:], [results[0]] * 2, rtol=1e-6, atol=1e-6)


def test_buckets_are_few_and_bounded():
    assert plan_buckets([30, 1, 4, 5, 1, 9, 0], limit=10) == [[0], [1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("in_function", [False, True])
def test_keras_model_with_sparse_and_missing_gradients(in_function):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((2,), dtype="int32"), keras.layers.Embedding(5, 4), keras.layers.Dense(1)]
    )
    unused = tf.Variable([1.0], name="unused")
    ids, targets = tf.constant([[0, 1], [1, 2]]), tf.constant([[[0.0], [1.0]], [[1.0], [2.0]]])

    def loss(ids, targets):
        errors = model(ids) - targets
        return tf.reduce_mean(errors**2), {"worst": tf.reduce_max(abs(errors))}

    train_op = create_optimizer(loss, 0.02, 60, 0, variables=[*model.trainable_variables, unused])
    step = tf.function(train_op) if in_function else train_op
    results = [step(ids, targets) for _ in range(60)]
    assert results[-1].loss < 0.01 * results[0].loss
    assert results[-1].extras["worst"] < 0.2
    assert unused.numpy() == [1.0]


def test_state_survives_a_tf_checkpoint(tmp_path):
    def make():
        variable, train_op = one_tensor(
            [1.0, 2.0],
            tf.float16,
            manual_fp16=True,
            init_loss_scale=64,
            loss_scale_period=3,
            beta_1=0.9,
            optimizer_type="lamb",
        )
        return variable, train_op, tf.train.Checkpoint(variable=variable, train_op=train_op)

    batches = [[0.1, 0.2], [np.inf, 0], [0.3, -0.1], [0.2, 0.2], [np.inf, 0], [-0.1, 0.4]]
    _, unbroken, checkpoint = make()
    for batch in batches[:3]:
        unbroken(batch)
    _, resumed, restored = make()
    restored.restore(checkpoint.save(tmp_path / "state")).assert_consumed()
    for batch in batches[3:]:
        unbroken(batch)
        resumed(batch)
    assert (int(resumed.global_step), float(resumed.loss_scale)) == (4, 32)
    np.testing.assert_array_equal(resumed.parameters[0].master, unbroken.parameters[0].master)


@pytest.mark.parametrize(
    ("use_resource", "dtype"), [(True, tf.float32), (False, tf.float32), (True, tf.float16)]
)
def test_graph_op_equals_the_eager_form(use_resource, dtype):
    options = {"optimizer_type": "lamb", "num_accumulation_steps": 2, "init_loss_scale": 8}
    options["manual_fp16" if dtype == tf.float16 else "use_fp16"] = True
    batches = [[1.0, 2.0], [3.0, -1.0], [np.inf, 0.0], [1.0, 1.0], [0.5, 0.1], [0.2, 0.3]]
    expected, eager = one_tensor([1.0, 2.0], dtype, beta_1=0.9, **options)
    for batch in batches:
        eager(batch)

    v1 = tf.compat.v1
    with tf.Graph().as_default():
        variable = v1.Variable([1.0, 2.0], dtype=dtype, name="kernel", use_resource=use_resource)
        global_step = v1.Variable(
            0, trainable=False, name="global_step", dtype=tf.int64, use_resource=use_resource
        )
        v1.add_to_collection(v1.GraphKeys.GLOBAL_STEP, global_step)
        gradient = v1.placeholder(tf.float32, [2])
        op = create_optimizer(linear_loss([variable])(gradient), 0.1, 1000, 0, **options)
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            steps = []
            for batch in batches:
                session.run(op, {gradient: batch})
                steps.append(session.run(global_step))
            final = session.run(variable)
    assert steps == [0, 1, 1, 1, 1, 2]
    np.testing.assert_allclose(final, expected, rtol=1e-6)
