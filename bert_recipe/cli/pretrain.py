"""Pre-trains BERT on records, on one process or on Horovod's ranks. Rerun the same command to resume.

With no model and no data given, it runs a small demo.
"""

import os
from collections.abc import Sequence

from bert_recipe.cli import demo, training_flags
from bert_recipe.cli.flags import Flags
from bert_recipe.data.manifest import read_manifest
from bert_recipe.errors import UserError
from bert_recipe.training import runtime

EXAMPLE = """
horovodrun -np 8 python run_pretraining.py --use_fp16 --bert_config_file=configs/bert_base.json \\
    --input_files_dir=records/train --eval_files_dir=records/eval --output_dir=results/base
"""


def define(flags: Flags) -> None:
    flags.group("Data")
    flags.paths("input_files_dir", "Folders of training records, separated by commas.")
    flags.paths("input_file", "Training records as files or patterns, separated by commas.")
    flags.paths("eval_files_dir", "Folders, files or patterns of held-out records.")
    flags.integer(
        "max_eval_steps", 100, "Evaluate this many x --eval_batch_size examples. 0 takes all.", minimum=0
    )
    flags.integer("max_seq_length", None, "Read from the records, and checked if given.", minimum=1)
    flags.integer("max_predictions_per_seq", None, "Read from the records, and checked if given.", minimum=1)
    flags.path("vocab_file", "The vocabulary, for records without a manifest. It is kept with the run.")
    flags.boolean("dynamic_masking", False, "Mask each example afresh in each epoch.")
    flags.real(
        "masked_lm_prob",
        None,
        "For --dynamic_masking. Default: the manifest's, or 0.15.",
        minimum=0,
        maximum=1,
    )
    flags.boolean("do_whole_word_mask", None, "For --dynamic_masking. Default: the manifest's, or off.")
    training_flags.define(flags)
    flags.group("Batch and schedule")
    flags.integer("num_train_steps", 100000, "Updates in all.", minimum=1)
    flags.integer("num_warmup_steps", 10000, "Updates over which the rate rises.", minimum=0)


def run(flags: Flags) -> None:
    sources = ("bert_config_file", "init_checkpoint", "input_files_dir", "input_file", "eval_files_dir")
    is_demo = not any(map(flags.given, sources))
    if is_demo:
        demo.set_defaults(flags)
    train_sources, eval_sources = _sources(flags)
    config = training_flags.to_config(flags, can_evaluate=is_demo or bool(eval_sources))
    if config.do_train and not (train_sources or is_demo):
        raise UserError("Training needs records. Pass --input_files_dir.")
    if not flags.dynamic_masking and (flags.given("masked_lm_prob") or flags.given("do_whole_word_mask")):
        raise UserError(
            "--masked_lm_prob and --do_whole_word_mask need --dynamic_masking; records are masked already."
        )
    world = runtime.start(config)

    from bert_recipe.tasks.pretraining import Pretraining, PretrainingConfig
    from bert_recipe.training.origin import find_model
    from bert_recipe.training.trainer import run_task

    inherited_vocab = None
    if is_demo:
        config, model, records = demo.prepare(flags, config, world)
        train_sources, eval_sources = [os.path.join(records, "train")], [os.path.join(records, "eval")]
    else:
        model, inherited_vocab = find_model(flags.bert_config_file, config, world)
    data = PretrainingConfig(
        train_sources=train_sources if config.do_train else (),
        eval_sources=eval_sources if config.do_eval or config.eval_every_steps else (),
        max_seq_length=flags.max_seq_length,
        max_predictions_per_seq=flags.max_predictions_per_seq,
        max_eval_examples=flags.max_eval_steps * flags.eval_batch_size or None,
        vocab_file=flags.vocab_file,
        inherited_vocab=inherited_vocab,
        dynamic_masking=flags.dynamic_masking,
        masked_lm_prob=flags.masked_lm_prob,
        do_whole_word_mask=flags.do_whole_word_mask,
        seed=flags.seed,
    )
    run_task(Pretraining(model, data, world), config, world)


def _sources(flags: Flags) -> tuple[Sequence[str], Sequence[str]]:
    """The training and held-out records. A folder with a manifest stands for its `train` and `eval`."""
    train, held_out = [], []
    for source in (*(flags.input_files_dir or ()), *(flags.input_file or ())):
        manifest = read_manifest(source)
        train.append(os.path.join(source, "train") if manifest else source)
        if manifest and "eval" in manifest.splits and manifest.splits["eval"].records:
            held_out.append(os.path.join(source, "eval"))
    if flags.eval_files_dir:
        held_out = [os.path.join(s, "eval") if read_manifest(s) else s for s in flags.eval_files_dir]
    elif flags.input_file and flags.do_eval and not held_out:
        held_out = train  # Google's script evaluates on --input_file.
    return train, held_out
