"""Packs the trainer's programs, their inputs and the CPU's answers, for `benchmarks.gpu.run`.

python -m benchmarks.gpu.pack FOLDER
"""

import argparse
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.export_step import Trainer, seeded_examples, without_constant_folding
from benchmarks.flops import useful_flops
from benchmarks.gpu.folder import Case, seeded_weight, sketch, write_cases
from benchmarks.launching import REPO
from bert_recipe.data.dataset import Example
from bert_recipe.errors import UserError
from bert_recipe.model.attention_check import refuse_model
from bert_recipe.model.config import BertConfig

# The trainer would find its loss scale by trials. This one suits seeded weights.
_PRECISION_FLAGS = {"fp16": ["--use_fp16", "--init_loss_scale=4096"], "bf16": ["--use_bf16"]}
_CHECKED_LAYERS = 2  # The last layer is computed differently from the others.
_CHECKED_ROWS = 8


def pack_checks(folder: Path, config: BertConfig, length: int, cudnn: bool) -> Iterator[Case]:
    config = dataclasses.replace(config, num_hidden_layers=_CHECKED_LAYERS)
    examples = seeded_examples(config, length, _CHECKED_ROWS * length)
    answers = _cpu_answers(config, examples)
    for precision, flags in _PRECISION_FLAGS.items():
        case = _case(f"check_{precision}_{length}", config, precision, examples)
        Trainer(config, examples, flags).step().save(folder / case.step_file)
        np.savez(folder / case.answers_file, **answers)
        yield _with_cudnn(folder, case, config, examples, flags) if cudnn else case


def pack_timed(folder: Path, model: str, config: BertConfig, options: argparse.Namespace) -> Iterator[Case]:
    flags = [*_PRECISION_FLAGS[options.precision], f"--optimizer_type={options.optimizer_type}"]
    update_file = f"{model}.update.json.gz"
    for length in options.lengths:
        examples = seeded_examples(config, length, options.tokens)
        case = _case(f"{model}_{length}", config, options.precision, examples, update_file)
        trainer = Trainer(config, examples, flags)
        trainer.step().save(folder / case.step_file)
        if length == options.lengths[0]:
            trainer.update().save(folder / update_file)
        np.savez_compressed(folder / case.examples_file, **_as_records(examples))
        yield _with_cudnn(folder, case, config, examples, flags) if options.cudnn else case


def _with_cudnn(
    folder: Path, case: Case, config: BertConfig, examples: Sequence[Example], flags: Sequence[str]
) -> Case:
    Trainer(config, examples, [*flags, "--attention=cudnn"]).step().save(folder / case.cudnn_step_file)
    return dataclasses.replace(case, has_cudnn=True)


def _case(
    name: str, config: BertConfig, precision: str, examples: Sequence[Example], update_file: str | None = None
) -> Case:
    rows, length = len(examples), len(examples[0].token_ids)
    flops = rows * useful_flops(config, length, len(examples[0].positions))
    return Case(name, config.to_dict(), precision, length, rows * length, flops, update_file)


def _cpu_answers(config: BertConfig, examples: Sequence[Example]) -> dict[str, Any]:
    """The loss and each weight's sketched gradient, in float32 and without XLA, under the same dropout."""
    trainer = Trainer(config, examples, ["--nouse_xla"], on_gpu=False)
    for name in trainer.weight_names:
        trainer.variables[name].assign(seeded_weight(name, trainer.variables[name].shape))
    loss = trainer.train_op.accumulate(*trainer.inputs).loss
    gradients = {name: sketch(trainer.variables[f"{name}/accum"].numpy()) for name in trainer.weight_names}
    return {"loss": loss.numpy(), **gradients}


def _as_records(examples: Sequence[Example]) -> dict[str, Any]:
    return {
        "input_ids": [example.token_ids for example in examples],
        "segment_ids": [example.segment_ids for example in examples],
        "masked_lm_positions": [example.positions for example in examples],
        "masked_lm_ids": [example.position_labels for example in examples],
        "masked_lm_weights": np.ones((len(examples), len(examples[0].positions)), np.float32),
        "next_sentence_labels": [example.label for example in examples],
    }


def pack(options: argparse.Namespace) -> None:
    folder = options.folder
    configs = {path.stem.removeprefix("bert_"): BertConfig.from_json_file(path) for path in options.configs}
    if len(configs) < len(options.configs):
        raise UserError("The files of --configs name the models, so their names must differ.")
    if options.cudnn:
        configs = {
            name: dataclasses.replace(config, attention_probs_dropout_prob=0.0)
            for name, config in configs.items()
        }
    for config in configs.values():
        if options.cudnn:
            refuse_model(config, tf.bfloat16)
        for length in options.lengths:
            seeded_examples(config, length, options.tokens)  # A bad size is refused before the slow work.
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Remove it, or name another folder.")

    first, cases = next(iter(configs.values())), []
    checks = [pack_checks(folder, first, length, options.cudnn) for length in options.lengths]
    for group in (*checks, *(pack_timed(folder, *model, options) for model in configs.items())):
        for case in group:
            print(f"Packed {case.name}.", flush=True)
            cases.append(case)
    write_cases(folder, cases)
    print(f"{folder} holds {sum(path.stat().st_size for path in folder.iterdir()) / 1e6:.1f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--configs",
        type=Path,
        nargs="+",
        default=[REPO / "configs/bert_base.json", REPO / "configs/bert_large.json"],
        help="the models to time; the first, cut to two layers, is also checked (default: base and large)",
    )
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512], help="default: 128 512")
    parser.add_argument("--tokens", type=int, default=16384, help="in a timed step (default: %(default)s)")
    parser.add_argument(
        "--precision", choices=_PRECISION_FLAGS, default="bf16", help="of our timed steps (default: bf16)"
    )
    parser.add_argument(
        "--optimizer_type", choices=("adam", "lamb"), default="adam", help="default: adam, as the peer has"
    )
    parser.add_argument(
        "--cudnn",
        action="store_true",
        help="add each step with cuDNN's attention; nobody then has attention dropout",
    )
    tf.get_logger().setLevel("ERROR")  # It would warn that the trainer is traced many times.
    try:
        pack(parser.parse_args())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    with without_constant_folding():
        main()
