"""Which files a run reads, and so what work it does. This is settled before TensorFlow is imported."""

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from bert_recipe.data.labelled.labels import label_key
from bert_recipe.data.labelled.splits import Split, Splits, customary_names
from bert_recipe.data.labelled.texts import Layout, own_layout, published_layout
from bert_recipe.data.manifest import read_manifest
from bert_recipe.errors import UserError
from bert_recipe.tasks.configs import ClassifyConfig, FineTuneConfig, LabelledFilesConfig, PretrainConfig

DEMO_RESULTS = "results"

Config = TypeVar("Config", bound=FineTuneConfig)


class Sources(NamedTuple):
    train: Sequence[str]
    held_out: Sequence[str]


def find_records(config: PretrainConfig) -> tuple[PretrainConfig, Sources]:
    """A folder with a manifest stands for its `train` and `eval`."""
    data, train, held_out = config.data, [], []
    for source in (*data.input_files_dir, *data.input_file):
        manifest = read_manifest(source)
        train.append(os.path.join(source, "train") if manifest else source)
        if manifest and "eval" in manifest.splits and manifest.splits["eval"].records:
            held_out.append(os.path.join(source, "eval"))
    if data.eval_files_dir:
        held_out = [os.path.join(s, "eval") if read_manifest(s) else s for s in data.eval_files_dir]
    elif data.input_file and config.do_eval and not held_out:
        held_out = train  # Google's script evaluates on --input_file.
    config = config.with_work_settled(can_evaluate=config.is_demo or bool(held_out))
    if config.do_train and not (train or config.is_demo):
        raise UserError("Training needs records. Pass --input_files_dir.")
    if not data.dynamic_masking and (data.masked_lm_prob, data.do_whole_word_mask) != (None, None):
        raise UserError(
            "--masked_lm_prob and --do_whole_word_mask need --dynamic_masking; records are masked already."
        )
    return config, Sources(train, held_out)


def find_labelled_files(config: Config) -> tuple[Config, dict[Split, str]]:
    given: dict[Split, str | None] = {"train": config.train_file, "predict": config.predict_file}
    if isinstance(config, LabelledFilesConfig):
        is_table = isinstance(config, ClassifyConfig)
        names = table_layout(config).file_names if is_table else customary_names("tsv", "txt", "conll")  # type: ignore[arg-type]
        splits = Splits(config.data_dir, names, given | {"eval": config.eval_file})
    elif config.evaluates and not config.predict_file:
        raise UserError("Evaluation needs data. Pass --predict_file.")
    else:  # In SQuAD, the questions to predict are the held-out ones.
        splits = Splits(None, {}, given | {"eval": config.predict_file})
    predicts = bool(config.predict_file) if config.do_predict is None else config.do_predict
    has_held_out = bool(splits.require("eval") if config.evaluates else splits.find("eval"))
    # A folder has its training file whatever the run is for, but nobody names one in order not to use it.
    if config.do_train is None and (config.train_file or not (config.do_eval or config.do_predict)):
        config = config.replace(do_train=bool(splits.find("train")) or not (has_held_out or predicts))
    config = config.with_work_settled(can_evaluate=has_held_out, predicts=predicts)
    needs: dict[Split, object] = {"train": config.do_train, "eval": config.evaluates, "predict": predicts}
    return config, {split: splits.require(split) for split, is_needed in needs.items() if is_needed}


def table_layout(config: ClassifyConfig, *, has_regression_head: bool = False) -> Layout:
    table, labels = config.table, config.table.labels or ()
    if config.task_name:
        for name in (name for name, value in vars(table).items() if value is not None):
            raise UserError(
                f"--task_name={config.task_name} has its own columns and labels. Drop it or --{name}."
            )
        return published_layout(config.task_name, config.language, config.train_language)
    if labels and table.regression:
        raise UserError("--labels lists classes, and --regression has none. Drop one of the two.")
    if labels and not 2 <= len(labels) == len(set(map(label_key, labels))):
        raise UserError(f"--labels={','.join(labels)} must list two or more labels, and none twice.")
    is_regression = has_regression_head and not labels if table.regression is None else table.regression
    columns = ("text",) if table.text_column is None else table.text_column
    return dataclasses.replace(
        own_layout(columns, table.label_column or "label", is_regression), classes=labels
    )
