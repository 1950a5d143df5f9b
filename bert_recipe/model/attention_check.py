"""What a run with `--attention=cudnn` does first: it refuses what cuDNN cannot do, and tries the rest."""

import dataclasses

import numpy as np
import tensorflow as tf

from bert_recipe.data.batch import Batch, Packer
from bert_recipe.data.dataset import Example
from bert_recipe.errors import UserError
from bert_recipe.model.architecture import ModelConfig
from bert_recipe.model.attention import Attention
from bert_recipe.model.layers import Layer, ModelOptions

_REMEDY = "Pass --attention=plain."
_OLDEST_CAPABILITY = (8, 0)
_HEAD_SIZES = range(8, 129, 8)
_LONGEST_TRIAL = 1024
_TRIAL_REACH = 17  # Short, so that all but the shortest rows are cut into blocks.
_TOLERANCE = {tf.float16: 2.0**-7, tf.bfloat16: 2.0**-4}  # Sixteen roundings.


def check_attention(config: ModelConfig, options: ModelOptions, length: int, *, use_xla: bool = True) -> None:
    """Raises a `UserError` unless `options.attention` works on this rank's device for rows of `length`."""
    if options.attention == "plain":
        return
    refuse_model(config, options.compute_dtype)
    if not use_xla:
        raise UserError("--attention=cudnn needs XLA. Drop --nouse_xla, or pass --attention=plain.")
    if not (gpus := tf.config.get_visible_devices("GPU")):
        raise UserError(f"--attention=cudnn needs a GPU, and this run is on the CPU. {_REMEDY}")
    if tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", ()) < _OLDEST_CAPABILITY:
        raise UserError(f"--attention=cudnn needs a card of compute capability 8.0 or more. {_REMEDY}")
    compare_with_plain(config, options, length)


def refuse_model(config: ModelConfig, compute_dtype: tf.DType) -> None:
    if compute_dtype not in _TOLERANCE:
        raise UserError("--attention=cudnn has no float32 kernel. Pass --use_bf16 or --use_fp16.")
    if rate := config.attention_probs_dropout_prob:
        raise UserError(
            "--attention=cudnn cannot draw our dropout masks, and this model's attention dropout is "
            f"{rate:g}. Set it to 0 in the model's config, or pass --attention=plain."
        )
    if (size := config.hidden_size // config.num_attention_heads) not in _HEAD_SIZES:
        raise UserError(
            f"--attention=cudnn needs heads whose size is a multiple of 8, up to 128, not {size}. {_REMEDY}"
        )


def compare_with_plain(config: ModelConfig, options: ModelOptions, length: int) -> None:
    """Runs both kinds on packed rows: for all tokens, for the reads alone, and with a local window."""
    batch = tf.nest.map_structure(tf.constant, _trial_batch(min(length, _LONGEST_TRIAL)))
    noise = np.random.default_rng(0).standard_normal(
        (2, len(batch.token_ids), config.hidden_size), np.float32
    )
    tokens, upstream = tf.unstack(tf.cast(noise, options.compute_dtype))
    # Weights of this size give scores of about 1. Smaller ones would hide a fault behind even attention.
    config = dataclasses.replace(config, initializer_range=config.hidden_size**-0.5)

    def results(options: ModelOptions) -> dict[str, tf.Tensor]:
        parent = Layer(config, options, "trial")
        wide, local = Attention(parent, "wide"), Attention(parent, "local", _TRIAL_REACH)

        @tf.function(jit_compile=True, autograph=False)
        def run(tokens: tf.Tensor, upstream: tf.Tensor, batch: Batch) -> dict[str, tf.Tensor]:
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(tokens)
                outputs = {
                    "global attention": wide(tokens, batch.token_grid, None),
                    "local attention": local(tokens, batch.token_grid, None),
                    "the last layer": wide.at_reads(
                        tf.gather(tokens, batch.read_tokens), tokens, batch, None
                    ),
                }
            gradients = {
                f"the gradient of {name}": tape.gradient(output, tokens, upstream[: output.shape[0]])
                for name, output in outputs.items()
            }
            return {name: tf.cast(value, tf.float32) for name, value in (outputs | gradients).items()}

        return run(tokens, upstream, batch)

    expected, limit = (
        results(dataclasses.replace(options, attention="plain")),
        _TOLERANCE[options.compute_dtype],
    )
    try:
        found = {name: value.numpy() for name, value in results(options).items()}
    except tf.errors.OpError as error:
        cause = error.message.strip().splitlines()[0]
        raise UserError(f"--attention=cudnn does not run here ({cause}). {_REMEDY}") from None
    for name, value in expected.items():
        difference = np.linalg.norm(found[name] - value.numpy()) / np.linalg.norm(value)
        if not difference <= limit:  # A NaN fails too.
            raise UserError(
                f"--attention=cudnn failed its check: {name} differs from the plain result by "
                f"{difference:.1%}, and rounding explains {limit:.1%}. {_REMEDY}"
            )


def _trial_batch(length: int) -> Batch:
    """A full row, and one that two examples share with some padding."""
    examples = [
        Example(np.zeros(size, int), np.zeros(size, int), 0, np.arange(0, size, 7), np.arange(0, size, 7))
        for size in (length, max(1, length // 2), max(1, length // 3))
    ]
    (batch,) = Packer.padded(length, length // 7 + 2, len(examples)).fitted([examples]).batches(examples)
    return batch
