"""The flags that every training command shares, and the `TrainingConfig` that they make."""

import dataclasses
import re
from typing import Any

from bert_recipe.cli import optimizer_flags
from bert_recipe.cli.flags import Flags
from bert_recipe.data.batch import MAX_SHAPES
from bert_recipe.distributed import launcher
from bert_recipe.errors import UserError
from bert_recipe.training.config import TrainingConfig


def _parse_span(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*(?:,\s*(\d+)\s*)?", text)
    first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 1 <= first <= last:
        raise ValueError("expected a step, or the first and the last, such as 10,15")
    return first, last


def define(
    flags: Flags, *, batch_size: int = 32, learning_rate: float = 5e-5, optimizer_type: str = "lamb"
) -> None:
    """A command adds the flags for the length of its run to the group "Batch and schedule"."""
    flags.group("Run")
    flags.path("bert_config_file", "The model's config. Default: the one that comes with --init_checkpoint.")
    flags.path(
        "init_checkpoint",
        "Weights to start from: a checkpoint, a run's folder, "
        "a Hugging Face folder or a model's name on the Hub.",
    )
    flags.path("output_dir", "Where checkpoints and logs go. A checkpoint in it is resumed.")
    flags.boolean("do_train", None, "Train. Default: on, unless something else is asked for.")
    flags.boolean("do_eval", None, "Evaluate at the end. Default: on if there is data for it.")
    flags.boolean("dry_run", False, "Check the flags, the data and the checkpoint, print the plan, and stop.")
    flags.integer(
        "seed", 12345, "Decides the initial weights, the order of the data and the dropout.", minimum=0
    )

    flags.group("Batch and schedule")
    flags.integer("train_batch_size", batch_size, "Examples per rank and micro-batch.", minimum=1)
    flags.integer("num_accumulation_steps", None, "Micro-batches per rank and update. Default: 1.", minimum=1)
    flags.integer(
        "global_batch_size", None, "Examples per update over all ranks. Sets the accumulation.", minimum=1
    )
    flags.integer("eval_batch_size", 8, "Examples per rank and evaluation batch.", minimum=1)
    flags.real("learning_rate", learning_rate, "The peak rate.", minimum=0)
    flags.boolean(
        "scale_learning_rate",
        None,
        "Multiply the rate by the number of ranks. Default: on, unless --global_batch_size is given.",
    )

    optimizer_flags.define(flags, optimizer_type=optimizer_type)

    flags.group("Speed and memory")
    flags.boolean("use_xla", True, "Compile the step with XLA.")
    flags.boolean("pack_sequences", True, "Lay examples end to end, so that padding costs nothing.")
    flags.integer(
        "max_batch_shapes",
        MAX_SHAPES,
        "The most shapes of packed batch. Each costs a compilation.",
        minimum=1,
    )
    flags.boolean(
        "recompute_activations", False, "Save memory by running each layer again in the backward pass."
    )

    flags.group("Checkpoints and stopping")
    flags.integer("save_checkpoints_steps", 1000, "Updates between checkpoints. 0 turns this off.", minimum=0)
    flags.real("save_checkpoints_secs", None, "Also save when this much time has passed.", minimum=0)
    flags.integer("keep_checkpoint_max", 5, "How many checkpoints to keep. 0 keeps all.", minimum=0)
    flags.boolean("allow_changed_run", False, "Resume although the data, model, batch or seed has changed.")
    flags.real("max_run_seconds", None, "Save and exit after this long.", minimum=0)
    flags.real(
        "stall_timeout_secs", 900, "End the job when a rank makes no progress for this long.", minimum=1
    )

    flags.group("Logs")
    flags.integer(
        "eval_every_steps",
        None,
        "Also evaluate after every so many updates, and --init_checkpoint before the first.",
        minimum=1,
    )
    flags.integer("display_loss_steps", 1, "Updates between log entries.", minimum=1)
    flags.boolean("report_loss", True, "Show progress. The log is written either way.")
    flags.boolean("verbose_logging", False, "Show TensorFlow's messages, and those of every rank.")
    flags.path("dllog_path", "The DLLogger file. Default: bert_dllog.json in --output_dir.")
    flags.custom(
        "profile_steps", None, "Write a TensorBoard profile of these updates, such as 10,15.", _parse_span
    )

    flags.ignored(
        booleans=("use_trt", "export_triton", "use_tpu", "use_one_hot_embeddings", "triton_model_overwrite"),
        others=(
            *("iterations_per_loop", "num_eval_iterations", "master", "num_tpu_cores"),
            *("tpu_name", "tpu_zone", "gcp_project"),
            *("triton_model_name", "triton_model_version", "triton_server_url", "triton_max_batch_size"),
            *("triton_dyn_batching_delay", "triton_engine_count"),
        ),
    )


def to_config(flags: Flags, *, can_evaluate: bool, wants_other_work: bool = False) -> TrainingConfig:
    """`can_evaluate` says that held-out data was given, `wants_other_work` that, say, --do_predict was."""
    if not flags.output_dir:
        raise UserError("Missing --output_dir. See --help.")
    has_horovod = flags.horovod if flags.horovod is not None else launcher.placement() is not None
    if flags.allreduce_dtype and not has_horovod:
        raise UserError(
            f"--allreduce_dtype={flags.allreduce_dtype} needs Horovod. It may be float16, float32 or "
            "float64 under horovodrun or with --horovod; otherwise drop it."
        )
    do_train = not (flags.do_eval or wants_other_work) if flags.do_train is None else flags.do_train
    do_eval = can_evaluate if flags.do_eval is None else flags.do_eval
    if not (do_train or do_eval or wants_other_work):
        raise UserError(
            "With training and evaluation both off, there is nothing to do. Pass --do_train or --do_eval."
        )
    if not can_evaluate and (flags.do_eval or flags.eval_every_steps):
        raise UserError(
            f"--{'do_eval' if flags.do_eval else 'eval_every_steps'} needs held-out data. See --help."
        )

    names = (field.name for field in dataclasses.fields(TrainingConfig))
    values: dict[str, Any] = {name: getattr(flags, name) for name in names if name in flags}
    values |= {
        "do_train": do_train,
        "do_eval": do_eval,
        "precision": optimizer_flags.precision(flags),
        "optimizer_options": optimizer_flags.options(flags),
    }
    if flags.scale_learning_rate is None:
        values["scale_learning_rate"] = flags.global_batch_size is None
    return TrainingConfig(**values)
