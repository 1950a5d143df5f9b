"""Builds a run's model and optimizer, restores or initialises them, and saves them."""

import json
import logging
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from bert_recipe import files, settings
from bert_recipe.data.batch import Batch
from bert_recipe.data.stream import Cursor, ShuffledStream, Stream
from bert_recipe.distributed.world import World
from bert_recipe.errors import SharedError, UserError
from bert_recipe.model import weights
from bert_recipe.model.bundle import Bundle
from bert_recipe.model.config import CONFIG_NAME
from bert_recipe.model.layers import ModelOptions
from bert_recipe.model.sources.base import CheckpointSource
from bert_recipe.model.sources.locate import locate
from bert_recipe.optim import CosineSchedule, TrainOp, WarmupStableDecay, create_optimizer
from bert_recipe.optim.create import find_rule
from bert_recipe.optim.rule import NO_DECAY, LearningRate
from bert_recipe.plurals import counted
from bert_recipe.training import changes
from bert_recipe.training.config import TrainConfig
from bert_recipe.training.plan import RAMPS, Plan
from bert_recipe.training.state import State, Stored
from bert_recipe.training.storage import Storage
from bert_recipe.training.task import Task

logger = logging.getLogger(__name__)

SETTINGS_NAME = "settings.flags"
_SETTINGS_HEADER = (
    "# The settings of this run, format version 1. --flagfile repeats it on any number of ranks.\n"
)
_PRECISIONS = {  # The type to compute in, and what the plan says.
    "float32": (tf.float32, "float32"),
    "fp16": (tf.float16, "float16 compute, float32 weights"),
    "manual_fp16": (tf.float16, "float16 weights, float32 masters"),
    "bf16": (tf.bfloat16, "bfloat16 compute, float32 weights"),
}


def model_options(config: TrainConfig) -> ModelOptions:
    return ModelOptions(
        compute_dtype=_PRECISIONS[config.precision.mode][0],
        variable_dtype=tf.float16 if config.precision.manual_fp16 else tf.float32,
        seed=config.seed,
        recompute_activations=config.speed.recompute_activations,
    )


def resolve(task: Task, config: TrainConfig, plan: Plan) -> TrainConfig:
    """`config` with nothing left to the number of ranks, the size of the data or the rule's defaults."""
    rule, given = find_rule(config.optimizer.optimizer_type), vars(config.optimizer)
    defaults = {
        "bias_correction": rule.CORRECTS_BIAS,
        "decay_power": rule.DECAY_POWER if config.schedule.schedule == "polynomial" else None,
        "exclude_from_weight_decay": task.config.spared_from_decay if task.config else NO_DECAY,
    }
    return config.spelt_out().replace(
        **{name: value for name, value in defaults.items() if given[name] is None},
        **dict.fromkeys(("num_accumulation_steps", "num_train_epochs", "num_train_tokens")),
        **dict.fromkeys(("warmup_proportion", "decay_proportion")),
        **{name: getattr(plan, name) for name in RAMPS},
        num_decay_steps=plan.decay_steps,
        global_batch_size=plan.global_batch_size,
        learning_rate=plan.learning_rate,
        scale_learning_rate=False,
        num_train_steps=plan.steps,
        num_warmup_steps=plan.warmup_steps,
    )


def build_train_op(task: Task, config: TrainConfig, plan: Plan, world: World) -> TrainOp:
    def loss(batch: Batch, key: tf.Tensor, positions: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        shares = batch._replace(
            position_weights=batch.position_weights / tf.maximum(positions, 1.0),
            example_weights=batch.example_weights / plan.global_batch_size,
        )
        terms = task.losses(shares, key)
        # A share of the global batch would underflow float16, so the loss is backpropagated at the size of
        # a micro-batch's mean. The accumulator divides by the same number again, in float32.
        return tf.add_n(list(terms.values())) * (plan.ranks * plan.accumulation), terms

    optimizer, precision = resolve(task, config, plan).optimizer, config.precision
    if not optimizer.aggregate_num and not tf.config.get_visible_devices("GPU"):
        # A CPU has no kernel launches to save, and one program for each shape compiles far sooner.
        optimizer = optimizer.replace(aggregate_num=1)
    span = plan.learning_rate, plan.steps, plan.warmup_steps
    schedules: dict[str, LearningRate] = {
        "cosine": CosineSchedule(*span),
        "wsd": WarmupStableDecay(*span, plan.decay_steps or 0),
    }
    return create_optimizer(
        loss,
        *span,
        schedule=schedules.get(config.schedule.schedule),
        hvd=world.hvd,
        manual_fp16=precision.manual_fp16,
        use_fp16=precision.use_fp16,
        num_accumulation_steps=plan.accumulation,
        allreduce_post_accumulation=config.ranks.allreduce_post_accumulation,
        allreduce_dtype=config.ranks.allreduce_dtype,
        init_loss_scale=precision.init_loss_scale,
        loss_scale_period=precision.loss_scale_period,
        loss_scale_factor=precision.loss_scale_factor,
        loss_scale_floor=precision.loss_scale_floor,
        variables=task.model.trainable_variables,
        jit_compile=config.speed.use_xla,
        **vars(optimizer),
    )


class Run:
    """All ranks make every call. Only the chief touches the output folder, so the others need not see it."""

    stream: Stream  # With `train_op`, it exists if there is a `plan`.
    train_op: TrainOp

    def __init__(self, task: Task, config: TrainConfig, world: World, storage: Storage) -> None:
        self.task, self.config, self.world, self.storage = task, config, world, storage
        self.plan: Plan | None = None
        may_write = config.do_train and not config.dry_run
        with world.failing_together():
            if config.do_train:
                if not (data := task.train_data):
                    raise UserError("The task has no train_data. Give it some, or turn do_train off.")
                self.stream = data if isinstance(data, Stream) else ShuffledStream(data, config.seed)
                if config.schedule.masking_ramp and not self.stream.can_ramp_masking:
                    raise UserError("--masking_ramp needs a token store, which bert-recipe tokenize makes.")
                tokens = self.stream.tokens_per_example() if config.schedule.num_train_tokens else 1
                self.plan = Plan.make(config, world.size, self.stream.epoch_size, tokens)
            if world.is_chief and may_write:
                storage.lock()
        task.model = task.build_model(model_options(config))

        # The optimizer is built with the rate that the checkpoint stored, so that is read first.
        found = world.on_chief(lambda: storage.load_newest(self._verify) or self._branch())
        self.stored = stored = Stored(*found) if found else None
        with world.failing_together():
            if self.plan:
                self.plan = changes.as_begun(self.plan, self.config.schedule, stored)
                self.train_op = build_train_op(task, config, self.plan, world)
            self.state = State(task.model, self.train_op if self.plan else None, config.precision.scales_loss)
        world.on_chief(self._load)
        self.state.broadcast(world)
        if may_write:
            world.on_chief(storage.set_aside_damaged)
        self.checkpoint = stored.prefix if stored else None  # The newest, which may still be being written.
        self._saved_step = self.state.step = stored.step if stored else 0
        self.state.tokens = stored.tokens if stored else 0
        # NVIDIA's checkpoints have no cursor.
        examples = self.state.step * (self.plan.global_batch_size if self.plan else 0)
        self.state.cursor = Cursor(*(stored and stored.cursor) or (self.state.step, examples))

    def save(self, *, wait: bool = False) -> None:
        """Starts writing a checkpoint, unless this step has one.

        Skips since then are left out. A resumed run repeats them, which spares overwriting a good file.
        """
        divergence, step = None, self.state.step
        if step != self._saved_step:
            divergence, record = self.state.reconcile(self.world), self._record(self.plan)
            # After a divergence the chief may be the rank at fault, so no earlier checkpoint is deleted.
            snapshot, prune = lambda: self.state.snapshot(record), not divergence
            self.checkpoint = self.world.on_chief(lambda: self.storage.save(step, snapshot, prune=prune))
            self._saved_step = step
        if wait or divergence:
            self.world.on_chief(self.storage.wait)
        if divergence:
            raise SharedError(
                f"{divergence}, which points to faulty hardware or mixed software versions. Rank 0's state "
                f"is saved as {self.checkpoint}, and earlier checkpoints are kept. Rerun to resume."
            )

    def write_files(self, contents: Mapping[str, str]) -> None:
        self.world.on_chief(lambda: self.storage.write_files(contents))

    def companion_files(self) -> dict[str, str]:
        """What makes the output folder usable alone, and the run repeatable from any working folder."""
        assert self.plan
        config = resolve(self.task, self.config, self.plan)
        places = (one for one in settings.walk(config) if one.value and one.parse in settings.PATH_PARSERS)
        config = config.replace(**{one.name: tf.nest.map_structure(_absolute, one.value) for one in places})
        contents = {SETTINGS_NAME: _SETTINGS_HEADER + config.to_flagfile(), **self.task.run_files()}
        return contents | ({CONFIG_NAME: self.task.config.to_json_string()} if self.task.config else {})

    def describe(self) -> str:
        """The few lines that say what the run is about to do."""
        config, plan, ranks, model = self.config, self.plan, self.world.size, self.task.config
        parameters = sum(weight.shape.num_elements() for weight in self.state.weights.values())
        sizes = f"{counted(model.num_hidden_layers, 'layer')}, hidden {model.hidden_size}, " if model else ""
        device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
        rows = {
            "Model": f"{sizes}{parameters:,} parameters",
            "Ranks": f"{ranks} on {device}, XLA {'on' if config.speed.use_xla else 'off'}",
            "Precision": _PRECISIONS[config.precision.mode][1],
        }
        if plan:
            if config.precision.scales_loss:
                rows["Precision"] += f", loss scale {float(self.train_op.loss_scale):.0f}"
            rows["Data"] = self.stream.describe(plan.examples)
            rows["Global batch"] = (
                f"{plan.global_batch_size:,} = {ranks} (ranks) x {config.batch.train_batch_size} (batch) "
                f"x {plan.accumulation} (accumulation)"
            )
            rows["Optimizer"] = (
                f"{config.optimizer.optimizer_type}, effective rate {plan.learning_rate:g}, "
                f"{counted(plan.steps, 'update')}, {plan.warmup_steps:,} of warm-up"
            )
            shaping = {"schedule": config.schedule.schedule, "num_decay_steps": plan.decay_steps}
            shaping |= {name: getattr(plan, name) for name in RAMPS}
            shaped = [f"--{name}={value}" for name, value in shaping.items() if value]
            rows |= {"Schedule": " ".join(shaped)} if shaped != ["--schedule=polynomial"] else {}
            rows |= self.task.describe()
            rows |= _costs(self.train_op, plan, parameters) if config.dry_run else {}
        rows["Output"] = config.folder
        return "\n".join(f"{name:<14}" + text.replace("\n", f"\n{'':<14}") for name, text in rows.items())

    def _record(self, plan: Plan | None) -> dict[str, Any]:
        """What a checkpoint keeps of its run. Without a plan, only what evaluation depends on."""
        fixed = {"task": self.task.name, **(self.task.config.to_dict() if self.task.config else {})}
        if not plan:
            return {"fixed": fixed, "noted": {}}
        fixed |= {"the training data": self.stream.identity, "the global batch size": plan.global_batch_size}
        declared = list(settings.walk(resolve(self.task, self.config, plan)))
        record = {
            "fixed": fixed
            | {f"--{s.name}": s.value for s in declared if s.on_change == "refuse"}
            | dict(self.task.identity()),
            "noted": {f"--{s.name}": s.value for s in declared if s.on_change == "warn"},
            "learning_rate": self.config.schedule.learning_rate,
            "effective_learning_rate": plan.learning_rate,
        }
        return json.loads(json.dumps(record, default=str))  # As it will be read back.

    def _branch(self) -> Stored | None:
        if not (source := self.config.resume_from):
            return None
        if not isinstance(found := locate(source), CheckpointSource):
            raise UserError(
                f"--resume_from={source} is no checkpoint of a run. Use --init_checkpoint for it."
            )
        return self._verify(Bundle(found.name))

    def _verify(self, checkpoint: Bundle) -> Stored:
        stored = Stored.read(checkpoint)
        if stored.run:
            record = self._record(self.plan and changes.as_begun(self.plan, self.config.schedule, stored))
            changes.check_same_run(
                stored.prefix, stored.run, record, self.config.checkpoints.allow_changed_run
            )
            changes.warn_of_a_changed_decay(stored, record)
        checkpoint.verify()
        return stored

    def _load(self) -> None:
        source = self.config.init_checkpoint
        if self.stored:
            self.state.load(Bundle(self.stored.prefix))
            passed_over = f" It takes precedence over --init_checkpoint={source}." if source else ""
            logger.info(
                "%s from %s.%s", "Resuming" if self.plan else "Loaded", self.stored.prefix, passed_over
            )
        elif source:
            shapes = {name: tuple(variable.shape) for name, variable in self.state.weights.items()}
            self.state.assign(weights.load_weights(source, shapes, self.task.new_pieces))
        elif not self.plan:
            raise UserError(
                f"There is no checkpoint in {self.config.folder} to evaluate. "
                "Pass --init_checkpoint or --do_train."
            )


def _absolute(path: str) -> str:
    """Leaves a remote path, and a model's name on the Hub, as they are."""
    is_here = not files.is_remote(path) and os.path.lexists(path.partition("/")[0])
    return os.path.abspath(path) if is_here else path


def _costs(train_op: TrainOp, plan: Plan, parameters: int) -> dict[str, str]:
    def size(count: float) -> str:
        return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"

    held = [(p.variable.shape.num_elements(), p.variable.dtype.size) for p in train_op.parameters]
    masters = sum(count for count, width in held if width < 4)
    slots = (slot for p in train_op.parameters for slot in train_op.optimizer.slots(p).named.values())
    sums = parameters  # The window keeps one for each.
    state = 4 * (sum(slot.shape.num_elements() for slot in slots) + sums + masters)
    # In a ring allreduce, each rank sends every value twice, less its own part.
    sent = 2 * (plan.ranks - 1) / plan.ranks * parameters * train_op.wire_dtype.size
    sent *= plan.accumulation if train_op.reduces_each_micro_batch else 1
    return {
        "Memory": f"{size(sum(count * width for count, width in held))} of weights and {size(state)} of "
        "optimizer state on each rank",
        "Wire": f"{size(sent)} of {train_op.wire_dtype.name} sent by each rank per update",
    }
