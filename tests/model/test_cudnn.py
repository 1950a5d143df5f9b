"""All that can be known of cuDNN's attention without a GPU."""

import dataclasses
import json
import re
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf

from benchmarks import peer_environments
from bert_recipe.errors import UserError
from bert_recipe.model import cudnn
from bert_recipe.model.attention_check import check_attention, compare_with_plain
from bert_recipe.model.heads import PretrainingModel
from bert_recipe.model.layers import ModelOptions
from tests.model.architectures import CONFIGS
from tests.model.gradients import losses_and_gradients
from tests.model.test_architectures import PACKED, plain_result
from tests.model.test_equivalences import assert_same

CONFIG = dataclasses.replace(CONFIGS["modernbert"], hidden_size=16, num_attention_heads=2)
FUSED = ModelOptions(tf.float16, tensor_cores=True, attention="cudnn")


def without_defaults(settings):
    """XLA reads the settings as a protocol buffer, where an empty or zero field is the same as none."""
    if not isinstance(settings, dict):
        return settings
    empty = [], 0, "0", "PRIMITIVE_TYPE_INVALID"
    return {
        name: without_defaults(value)
        for name, value in settings.items()
        if name == "workspace_size" or not (value in empty or name == "seed")  # Only dropout reads the seed.
    }


def calls(hlo):
    """The results, target, operands and settings of each custom call."""
    call = r'= (\(.*?\)) custom-call\(.*?target="(.*?)", operand_layout_constraints=(\{.*?\}\})'
    found = re.findall(f"{call}.*backend_config=(.*)", hlo)
    return [(*call[:3], without_defaults(json.loads(call[3]))) for call in found]


@pytest.mark.torch
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_calls_are_those_of_jax(dtype):
    @tf.function(jit_compile=True, autograph=False)
    def both_passes(vectors, visible, upstream):
        with tf.GradientTape() as tape:
            tape.watch(vectors)
            context = cudnn.attend(*vectors, visible)
        return context, tape.gradient(context, vectors, upstream)

    queries, keys = tf.ones([3, 2, 24, 64], dtype), tf.ones([3, 2, 128, 64], dtype)
    inputs = [queries, keys, keys + 1], tf.ones([3, 1, 24, 128], bool), queries + 1
    ours = calls(both_passes.experimental_get_compiler_ir(*inputs)(stage="hlo"))
    script, sizes = Path(__file__).with_name("cudnn_calls.py"), map(str, (3, 2, 24, 128, 64))
    command = [peer_environments.jax(), "-I", script, dtype, *sizes]
    assert len(ours) == 2
    assert ours == calls(subprocess.check_output(command, text=True))


def stand_in_for_cudnn(monkeypatch, fault=None):
    """Computes what the calls mean, from the operands in the order in which JAX passes them."""

    def call(target, operands, results):
        queries, keys, values, *rest = (tf.cast(operand, tf.float32) for operand in operands)
        assert queries.shape[2] % 2 == keys.shape[2] % 2 == 0
        bias = rest[0] if len(rest) == 1 else rest[2]
        scores = tf.matmul(queries, keys, transpose_b=True) + (0 if fault == "no mask" else bias)
        if target.endswith("Backward"):
            log_totals, upstream, _, context = rest
            weights = tf.exp(scores - log_totals[..., None])
            mean = 0 if fault == "gradient" else tf.reduce_sum(upstream * context, -1, keepdims=True)
            of_scores = weights * (tf.matmul(upstream, values, transpose_b=True) - mean)
            found = (
                of_scores @ keys,
                *(tf.matmul(*x, transpose_a=True) for x in [(of_scores, queries), (weights, upstream)]),
            )
        else:
            found = tf.nn.softmax(scores) @ values, tf.reduce_logsumexp(scores, -1)
        return [
            tf.ensure_shape(tf.cast(x, spec.dtype), spec.shape)
            for x, spec in zip(found, results, strict=True)
        ]

    monkeypatch.setattr(cudnn, "_call", call)


@pytest.fixture
def uncompiled(monkeypatch):
    """The stand-in needs no XLA, whose compilations would take most of these tests' time."""
    monkeypatch.setattr(cudnn, "_require_static_shapes", lambda *_: None)
    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


def test_the_check_passes_a_right_kernel_in_rows_and_in_blocks(monkeypatch):
    stand_in_for_cudnn(monkeypatch)
    compare_with_plain(CONFIG, FUSED, 72)


@pytest.mark.parametrize("architecture", ["modernbert", "roberta"])
def test_a_packed_model_gives_the_plain_losses_and_gradients(monkeypatch, uncompiled, architecture):
    stand_in_for_cudnn(monkeypatch)
    fused = PretrainingModel(CONFIGS[architecture], dataclasses.replace(FUSED, compute_dtype=tf.float32))
    assert_same(losses_and_gradients(fused, PACKED), plain_result(CONFIGS[architecture]))


@pytest.mark.parametrize(
    ("fault", "what"), [("no mask", "global attention"), ("gradient", "the gradient of")]
)
def test_the_check_fails_a_wrong_kernel(monkeypatch, uncompiled, fault, what):
    stand_in_for_cudnn(monkeypatch, fault)
    with pytest.raises(UserError, match=f"failed its check: {what}"):
        compare_with_plain(CONFIG, FUSED, 24)


def test_a_device_without_the_kernel_is_named():
    with tf.device("CPU"), pytest.raises(UserError, match=r"does not run here \(.*cudnn"):
        compare_with_plain(CONFIG, FUSED, 24)


@pytest.mark.parametrize(
    ("config", "options", "use_xla", "message"),
    [
        ({}, {"compute_dtype": tf.float32}, True, "no float32 kernel"),
        ({"attention_probs_dropout_prob": 0.1}, {}, True, "attention dropout is 0.1"),
        ({"num_attention_heads": 4}, {}, True, "up to 128, not 4"),
        ({}, {}, False, "needs XLA"),
        ({}, {}, True, "needs a GPU"),
    ],
)
def test_refusals(monkeypatch, config, options, use_xla, message):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [])
    config, options = dataclasses.replace(CONFIG, **config), dataclasses.replace(FUSED, **options)
    check_attention(config, dataclasses.replace(options, attention="plain"), 32, use_xla=use_xla)
    with pytest.raises(UserError, match=message):
        check_attention(config, options, 32, use_xla=use_xla)


def test_a_trace_for_any_number_of_rows_is_refused():
    specs = *[tf.TensorSpec([None, 2, 8, 8], tf.float16)] * 3, tf.TensorSpec([None, 1, 8, 8], tf.bool)
    with pytest.raises(UserError, match="traced for each shape"):
        tf.function(cudnn.attend, jit_compile=True, autograph=False).get_concrete_function(*specs)
