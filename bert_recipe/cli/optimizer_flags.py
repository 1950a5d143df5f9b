"""The flags that become arguments of `create_optimizer`, and the choice of precision."""

import math
from typing import Any

from bert_recipe.cli.flags import Flags
from bert_recipe.errors import UserError
from bert_recipe.training.config import Precision

# Flags that `create_optimizer` takes under the same name.
_PASSED_ON = (
    *("beta_1", "beta_2", "epsilon", "weight_decay_rate", "exclude_from_weight_decay", "bias_correction"),
    *("exclude_from_layer_adaptation", "lower_bound", "upper_bound"),
    *("clip_norm", "clip_gradient", "rescale_grad", "decay_power", "aggregate_num"),
    *("init_loss_scale", "loss_scale_period", "loss_scale_factor", "loss_scale_floor"),
    *("allreduce_post_accumulation", "allreduce_dtype"),
)
_PRECISIONS: dict[str, Precision] = {"use_fp16": "fp16", "manual_fp16": "manual_fp16", "use_bf16": "bf16"}


def parse_scale(text: str) -> float:
    """A positive number, written as `65536`, `6.5e4` or `2**16`."""
    base, is_power, exponent = text.partition("**")
    try:
        value = math.pow(float(base), float(exponent)) if is_power else float(base)
    except (ValueError, OverflowError):
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError("expected a positive number such as 65536, 6.5e4 or 2**16")
    return value


def define(flags: Flags, *, optimizer_type: str) -> None:
    flags.group("Optimizer")
    flags.choice("optimizer_type", optimizer_type, ("lamb", "adam"), "The update rule.")
    flags.real("beta_1", 0.9, "Decay of the first moment.")
    flags.real("beta_2", 0.999, "Decay of the second moment.")
    flags.real("epsilon", 1e-6, "Added to the root of the second moment.")
    flags.real("weight_decay_rate", 0.01, "Decoupled weight decay.", minimum=0)
    flags.comma_list(
        "exclude_from_weight_decay", "LayerNorm,layer_norm,bias", "Patterns of names without decay."
    )
    flags.comma_list(
        "exclude_from_layer_adaptation",
        None,
        "Patterns of names without LAMB's trust ratio. MLPerf uses LayerNorm,bias.",
    )
    flags.boolean("bias_correction", None, "Correct the moments' bias. Default: on for LAMB, off for Adam.")
    flags.real("lower_bound", None, "The least weight norm in LAMB's trust ratio.", minimum=0)
    flags.real("upper_bound", None, "The greatest weight norm in LAMB's trust ratio.", minimum=0)
    flags.real("clip_norm", 1.0, "The limit on the global gradient norm. 0 turns it off.", minimum=0)
    flags.real("clip_gradient", None, "A limit on each element of the gradient.", minimum=0)
    flags.real("rescale_grad", 1.0, "A factor on the gradient, before any clipping.")
    flags.real(
        "decay_power", None, "The power of the rate's decay. Default: 0.5 for LAMB, 1 for Adam.", minimum=0
    )
    flags.integer(
        "aggregate_num",
        None,
        "The most tensors in one fused update. Default: all on a GPU, 1 on a CPU.",
        minimum=1,
    )

    flags.group("Precision")
    flags.boolean("use_fp16", False, "Compute in float16 from float32 weights, with a dynamic loss scale.")
    flags.alias("amp", "use_fp16")
    flags.boolean(
        "manual_fp16", False, "Keep float16 weights, with float32 masters and a dynamic loss scale."
    )
    flags.boolean("use_bf16", False, "Compute in bfloat16 from float32 weights.")
    flags.custom(
        "init_loss_scale", "2**32", "Where the loss scale starts: 65536, 6.5e4 or 2**16.", parse_scale
    )
    flags.boolean("calibrate_loss_scale", True, "Lower the initial scale by trials that use up no data.")
    flags.integer("loss_scale_period", 1000, "Good updates in a row after which the scale grows.", minimum=1)
    flags.real("loss_scale_factor", 2.0, "What the scale is multiplied or divided by.", minimum=1)
    flags.custom("loss_scale_floor", "1", "The least the scale shrinks to.", parse_scale)
    flags.integer(
        "max_skips_at_floor", 20, "Skips in a row that end the run, once the scale cannot shrink.", minimum=1
    )

    flags.group("Ranks")
    flags.boolean("horovod", None, "Use Horovod. Default: on under horovodrun, mpirun or srun.")
    flags.boolean(
        "allreduce_post_accumulation", True, "Sum gradients once per update, not after each micro-batch."
    )
    flags.choice(
        "allreduce_dtype",
        None,
        ("float16", "float32", "float64"),
        "The gradients' type on the wire. Default: float16 in either fp16 mode, else float32.",
    )


def precision(flags: Flags) -> Precision:
    chosen = [name for name in _PRECISIONS if getattr(flags, name)]
    if len(chosen) > 1:
        raise UserError(f"--{chosen[0]} and --{chosen[1]} exclude each other. Choose one.")
    return _PRECISIONS[chosen[0]] if chosen else "float32"


def options(flags: Flags) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in _PASSED_ON}
