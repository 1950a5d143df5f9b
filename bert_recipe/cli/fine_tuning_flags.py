"""The flags that the fine-tuning commands share, and the start of their runs."""

from typing import TYPE_CHECKING, Any

from bert_recipe.cli import training_flags
from bert_recipe.cli.flags import Flags
from bert_recipe.data.labelled.splits import Split, Splits
from bert_recipe.distributed.world import World
from bert_recipe.training import runtime
from bert_recipe.training.config import TrainingConfig

if TYPE_CHECKING:
    from bert_recipe.tasks.fine_tuning import Inputs, Start


def define_files(flags: Flags) -> None:
    """For a task that has a file for each of training, evaluation and prediction."""
    flags.path("data_dir", "The folder with the training, held-out and test files.")
    flags.path("train_file", "The file to train on, in place of the one in --data_dir.")
    flags.path("eval_file", "The file to evaluate on, in place of the one in --data_dir.")
    flags.path("predict_file", "The file to predict for, in place of the one in --data_dir.")
    flags.text_encoding()


def define(flags: Flags, *, max_seq_length: int = 128, epochs: float = 3, **training_defaults: Any) -> None:
    flags.group("Text")
    flags.path("vocab_file", "The vocabulary. Default: the one that comes with --init_checkpoint.")
    flags.boolean(
        "do_lower_case",
        None,
        "Lower the text and strip its accents. Default: as in the model's training, or by its vocabulary.",
    )
    flags.integer("max_seq_length", max_seq_length, "The most tokens in a sequence.", minimum=3)
    training_flags.define(flags, **training_defaults)
    flags.group("Run")
    flags.boolean("do_predict", None, "Write predictions. Default: on if --predict_file is given.")
    flags.group("Batch and schedule")
    flags.integer("predict_batch_size", 8, "Examples per rank and prediction batch.", minimum=1)
    flags.real("num_train_epochs", epochs, "Passes over the training data.", minimum=0)
    flags.integer("num_train_steps", None, "Updates in all, in place of --num_train_epochs.", minimum=1)
    flags.real(
        "warmup_proportion", 0.1, "The share of the updates over which the rate rises.", minimum=0, maximum=1
    )


def given_files(flags: Flags) -> dict[Split, str | None]:
    return {"train": flags.train_file, "eval": flags.eval_file, "predict": flags.predict_file}


def to_config(flags: Flags, splits: Splits) -> tuple[TrainingConfig, dict[Split, str]]:
    """The run's config, and the files that it needs."""
    do_predict = bool(flags.predict_file) if flags.do_predict is None else flags.do_predict
    has_held_out = bool(splits.find("eval"))
    if flags.do_eval or flags.eval_every_steps:
        splits.require("eval")
    # A folder has its training file whatever the run is for, but nobody names one in order not to use it.
    if flags.train_file or not (flags.do_eval or flags.do_predict):
        flags.set_default("do_train", bool(splits.find("train")) or not (has_held_out or do_predict))
    config = training_flags.to_config(flags, can_evaluate=has_held_out, wants_other_work=do_predict)
    needs: dict[Split, bool] = {
        "train": config.do_train,
        "eval": config.do_eval or bool(config.eval_every_steps),
        "predict": do_predict,
    }
    return config, {split: splits.require(split) for split, is_needed in needs.items() if is_needed}


def begin(flags: Flags, config: TrainingConfig, paths: dict[Split, str]) -> tuple[World, "Start", "Inputs"]:
    """Joins the job and finds the model. TensorFlow may be used from here on."""
    world = runtime.start(config)

    from bert_recipe.tasks.fine_tuning import Inputs, find_start

    start = find_start(
        config,
        world,
        config_file=flags.bert_config_file,
        vocab_file=flags.vocab_file,
        do_lower_case=flags.do_lower_case,
    )
    return world, start, Inputs(paths, flags.max_seq_length, flags.predict_batch_size)
