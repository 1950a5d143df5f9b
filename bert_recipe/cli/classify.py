"""Fine-tunes BERT to classify or score texts: GLUE, XNLI, or a CSV, TSV or JSON Lines file of your own.

Rerun the same command to resume.
"""

import dataclasses

from bert_recipe.cli import fine_tuning_flags
from bert_recipe.cli.flags import Flags
from bert_recipe.data.labelled.labels import label_key
from bert_recipe.data.labelled.splits import Splits
from bert_recipe.data.labelled.texts import TASK_NAMES, Layout, own_layout, published_layout
from bert_recipe.errors import UserError

EXAMPLE = """
python run_classifier.py --init_checkpoint=google-bert/bert-base-uncased --optimizer_type=adam \\
    --task_name=mrpc --data_dir=glue/MRPC --output_dir=results/mrpc
python run_classifier.py --init_checkpoint=google-bert/bert-base-uncased --optimizer_type=adam \\
    --train_file=reviews.csv --text_column=review --label_column=stars --output_dir=results/reviews
"""

_OWN_TABLE_FLAGS = ("text_column", "label_column", "labels", "regression")


def define(flags: Flags) -> None:
    flags.group("Data")
    flags.string("task_name", None, f"One of {', '.join(TASK_NAMES)}. Leave it out for a table of your own.")
    fine_tuning_flags.define_files(flags)
    flags.string("language", "zh", "XNLI's language.")
    flags.string("train_language", None, "XNLI's language for training. Default: --language.")
    flags.group("A table of your own")
    flags.comma_list("text_column", "text", "The column with the text, or two columns for pairs.")
    flags.string("label_column", "label", "The column with the labels.")
    flags.comma_list("labels", None, "All labels, in order. Default: the model's, or the training file's.")
    flags.boolean("regression", False, "The labels are numbers to be predicted, and not classes.")
    fine_tuning_flags.define(flags)
    flags.ignored(others=("doc_stride",))


def run(flags: Flags) -> None:
    layout = _layout(flags)
    splits = Splits(flags.data_dir, layout.file_names, fine_tuning_flags.given_files(flags))
    config, paths = fine_tuning_flags.to_config(flags, splits)
    world, start, inputs = fine_tuning_flags.begin(flags, config, paths)

    from bert_recipe.tasks.classification import Classification
    from bert_recipe.training.trainer import run_task

    if start.head and start.head.kind == "regression" and not config.do_train:
        flags.set_default("regression", not flags.labels)
        layout = _layout(flags)
    with world.failing_together():
        task = Classification(start, inputs, layout, flags.encoding)
    run_task(task, config, world)


def _layout(flags: Flags) -> Layout:
    if flags.task_name:
        for name in filter(flags.given, _OWN_TABLE_FLAGS):
            raise UserError(
                f"--task_name={flags.task_name} has its own columns and labels. Drop it or --{name}."
            )
        return published_layout(flags.task_name, flags.language, flags.train_language)
    labels = flags.labels or ()
    if labels and flags.regression:
        raise UserError("--labels lists classes, and --regression has none. Drop one of the two.")
    if labels and not 2 <= len(labels) == len(set(map(label_key, labels))):
        raise UserError(f"--labels={','.join(labels)} must list two or more labels, and none twice.")
    layout = own_layout(flags.text_column, flags.label_column, flags.regression)
    return dataclasses.replace(layout, classes=labels)
