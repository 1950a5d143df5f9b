"""The few lines that say what a run is about to do."""

import tensorflow as tf

from bert_recipe.optim import TrainOp
from bert_recipe.plurals import counted
from bert_recipe.training.config import TrainingConfig
from bert_recipe.training.plan import Plan
from bert_recipe.training.task import Task

_PRECISIONS = {
    "float32": "float32",
    "fp16": "float16 compute, float32 weights",
    "manual_fp16": "float16 weights, float32 masters",
    "bf16": "bfloat16 compute, float32 weights",
}


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def summarize(
    task: Task, config: TrainingConfig, ranks: int, plan: Plan | None, train_op: TrainOp | None
) -> str:
    model, variables = task.config, task.model.trainable_variables
    parameters = sum(variable.shape.num_elements() for variable in variables)
    device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    layers = counted(model.num_hidden_layers, "layer")
    rows = {
        "Model": f"{layers}, hidden {model.hidden_size}, {parameters:,} parameters",
        "Ranks": f"{ranks} on {device}, XLA {'on' if config.use_xla else 'off'}",
        "Precision": _PRECISIONS[config.precision],
    }
    if plan and train_op and (data := task.train_data):
        if config.scales_loss:
            rows["Precision"] += f", loss scale {float(train_op.loss_scale):.0f}"
        epochs = plan.steps * plan.global_batch_size / len(data)
        rows["Data"] = (
            f"{counted(len(data), 'example')} of up to {data.max_length} tokens, {epochs:,.2f} epochs"
        )
        rows["Global batch"] = (
            f"{plan.global_batch_size:,} = {ranks} (ranks) x {config.train_batch_size} (batch) "
            f"x {plan.accumulation} (accumulation)"
        )
        rows["Optimizer"] = (
            f"{config.optimizer_type}, effective rate {plan.learning_rate:g}, "
            f"{counted(plan.steps, 'update')}, {plan.warmup_steps:,} of warm-up"
        )
        if config.dry_run:
            weights = sum(variable.shape.num_elements() * variable.dtype.size for variable in variables)
            masters = sum(
                p.master.shape.num_elements() for p in train_op.parameters if p.master is not p.variable
            )
            optimizer = 4 * (3 * parameters + masters)  # Two moments and the accumulator.
            rows["Memory"] = (
                f"{_size(weights)} of weights and {_size(optimizer)} of optimizer state on each rank"
            )
            # In a ring allreduce, each rank sends every value twice, less its own part.
            sent = 2 * (ranks - 1) / ranks * parameters * train_op.wire_dtype.size
            sent *= plan.accumulation if train_op.reduces_each_micro_batch else 1
            rows["Wire"] = f"{_size(sent)} of {train_op.wire_dtype.name} sent by each rank per update"
    rows["Output"] = config.output_dir
    return "\n".join(f"{name:<14}{text}" for name, text in rows.items())
