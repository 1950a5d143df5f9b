"""`create_optimizer`: checks its options and assembles a `TrainOp`."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import tensorflow as tf

from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.optim import graph_mode
from bert_recipe.optim.loss_scale import DynamicLossScale
from bert_recipe.optim.parameter import as_tf_variable
from bert_recipe.optim.rules import AdamWeightDecayOptimizer, LAMBOptimizer
from bert_recipe.optim.schedule import Schedule
from bert_recipe.optim.train_op import TrainOp, UpdateOptions

WIRE_DTYPES = ("float16", "float32", "float64")
_LAMB_OPTIONS = ("exclude_from_layer_adaptation", "lower_bound", "upper_bound")


def create_optimizer(
    loss: Callable[..., Any] | tf.Tensor,
    init_lr: float,
    num_train_steps: int,
    num_warmup_steps: int | None,
    hvd: ModuleType | None = None,
    manual_fp16: bool = False,
    use_fp16: bool = False,
    num_accumulation_steps: int = 1,
    optimizer_type: str = "adam",
    allreduce_post_accumulation: bool = False,
    init_loss_scale: float = 2**32,
    *,
    variables: Sequence[Any] | None = None,
    decay_power: float | None = None,
    clip_norm: float | None = 1.0,
    clip_gradient: float | None = None,
    rescale_grad: float = 1.0,
    loss_scale_period: int = 1000,
    loss_scale_factor: float = 2.0,
    loss_scale_floor: float = 1.0,
    allreduce_dtype: str | tf.DType | None = None,
    aggregate_num: int | None = None,
    replicated: bool = True,
    jit_compile: bool | None = None,
    **rule_options: Any,
) -> Any:
    """Builds LAMB or Adam. `global_step` advances only when all ranks agree that the gradients are finite.

    Args:
        loss: A callable that takes a micro-batch and returns its mean loss, or `(loss, extras)`.
            In a `tf.compat.v1` graph, it may be a tensor.
        init_lr: The peak learning rate. It is used as given, whatever the number of ranks.
        num_train_steps: The update at which the rate has decayed to 0.
        num_warmup_steps: Updates over which the rate rises from 0.
        hvd: The initialised `horovod.tensorflow` module. The ranks must start from equal weights.
        manual_fp16: The model has float16 variables. They get float32 masters, and the loss is scaled.
        use_fp16: The model computes in float16 from float32 variables. The loss is scaled.
        num_accumulation_steps: Micro-batches per update on each rank.
        optimizer_type: "adam" or "lamb".
        allreduce_post_accumulation: Sum over the ranks once per update, not after each micro-batch.
        init_loss_scale: Where the loss scale starts, in either fp16 mode.
        variables: The `tf.Variable`s or Keras variables to train. In a graph, all trainable ones by default.
        decay_power: The power of the rate's decay. By default 0.5 for LAMB and 1 for Adam.
        clip_norm: The limit on the global gradient norm. None or 0 turns it off.
        clip_gradient: A limit on each element of the gradient, applied before `clip_norm`.
        rescale_grad: A factor on the gradient, applied before both limits.
        loss_scale_period: Good updates in a row after which the scale grows.
        loss_scale_factor: What the scale is multiplied or divided by.
        loss_scale_floor: The least the scale shrinks to.
        allreduce_dtype: The type on the wire. By default float16 in either fp16 mode, else the gradients'.
        aggregate_num: The most tensors that one fused program updates. By default all.
        replicated: False if each rank holds other variables. Only the norm and the vote are then shared.
        jit_compile: True compiles the loss with XLA, as well as the update. False compiles neither.
        **rule_options: Passed to `LAMBOptimizer` or `AdamWeightDecayOptimizer`.

    Returns:
        A `TrainOp`. For a loss tensor, an op that runs one micro-batch and advances the graph's global step.
    """
    if manual_fp16 and use_fp16:
        raise UserError("manual_fp16 and use_fp16 exclude each other. Choose one.")
    for name, value, least in (
        ("num_train_steps", num_train_steps, 1),
        ("num_warmup_steps", num_warmup_steps, 0),
        ("num_accumulation_steps", num_accumulation_steps, 1),
        ("aggregate_num", aggregate_num, 1),
        ("init_lr", init_lr, 0),
        ("decay_power", decay_power, 0),
        ("clip_norm", clip_norm, 0),
        ("clip_gradient", clip_gradient, 0),
    ):
        if value is not None and not value >= least:
            raise UserError(f"{name} must be at least {least}, not {value}.")
    optimizer = _rule(
        optimizer_type, init_lr, num_train_steps, num_warmup_steps or 0, decay_power, rule_options
    )
    variables = _trainable(variables, loss, manual_fp16)
    scaled = manual_fp16 or use_fp16
    options = UpdateOptions(
        num_accumulation_steps=num_accumulation_steps,
        allreduce_post_accumulation=allreduce_post_accumulation,
        wire_dtype=_wire_dtype(allreduce_dtype, hvd, scaled, variables),
        rescale_grad=rescale_grad,
        clip_gradient=clip_gradient,
        clip_norm=clip_norm,
        aggregate_num=aggregate_num,
        replicated=replicated,
        jit_compile=jit_compile,
    )
    if scaled:
        loss_scale = DynamicLossScale(
            init_loss_scale,
            loss_scale_period,
            loss_scale_factor,
            floor=loss_scale_floor,
            overflows_to_shrink=2 if manual_fp16 else 1,
        )
    else:
        loss_scale = DynamicLossScale(1, multiplier=1)

    if callable(loss):
        global_step = tf.Variable(0, dtype=tf.int64, trainable=False, name="global_step")
        return TrainOp(loss, variables, optimizer, loss_scale, global_step, World(hvd), options)
    return graph_mode.training_op(loss, variables, optimizer, loss_scale, World(hvd), options)


def _rule(
    optimizer_type: str, peak: float, steps: int, warmup: int, power: float | None, options: dict[str, Any]
) -> AdamWeightDecayOptimizer:
    if optimizer_type.lower() == "lamb":
        schedule = Schedule(peak, steps, warmup, 0.5 if power is None else power, decay_from_step_zero=True)
        return LAMBOptimizer(schedule, **options)
    if optimizer_type.lower() != "adam":
        raise UserError(f"optimizer_type must be lamb or adam, not {optimizer_type!r}.")
    for name in _LAMB_OPTIONS:
        if options.pop(name, None) is not None:
            raise UserError(
                f"{name} shapes LAMB's trust ratio, and optimizer_type is adam. Drop one of them."
            )
    return AdamWeightDecayOptimizer(Schedule(peak, steps, warmup, 1 if power is None else power), **options)


def _trainable(variables: Sequence[Any] | None, loss: Any, manual_fp16: bool) -> list[Any]:
    if not callable(loss):
        if tf.compat.v1.executing_eagerly_outside_functions():
            raise UserError("Outside a tf.compat.v1 graph, loss must be a callable that returns the loss.")
        variables = tf.compat.v1.trainable_variables() if variables is None else variables
    unique = list({id(variable): variable for variable in variables or ()}.values())
    if not unique:
        raise UserError(
            "There is nothing to train. Build the model, and pass variables=model.trainable_variables."
        )
    for variable in map(as_tf_variable, unique):
        if variable.dtype == tf.float16 and not manual_fp16:
            raise UserError(f"{variable.name} is float16, which needs manual_fp16=True.")
    return unique


def _wire_dtype(chosen: Any, hvd: ModuleType | None, scaled: bool, variables: Sequence[Any]) -> tf.DType:
    if chosen is None:
        is_double = any(as_tf_variable(variable).dtype == tf.float64 for variable in variables)
        return tf.float16 if scaled else tf.float64 if is_double else tf.float32
    name = getattr(chosen, "name", chosen)
    if name not in WIRE_DTYPES:
        raise UserError(f"allreduce_dtype must be one of {', '.join(WIRE_DTYPES)}, not {name!r}.")
    if hvd is None:
        raise UserError(
            f"allreduce_dtype ({', '.join(WIRE_DTYPES)}) needs Horovod. Pass hvd, or leave it unset."
        )
    return tf.as_dtype(name)
