"""Fine-tunes BERT to tag named entities in CoNLL-style files, and scores it by entity.

Rerun the same command to resume.
"""

from bert_recipe.cli import fine_tuning_flags
from bert_recipe.cli.flags import Flags
from bert_recipe.data.labelled.splits import Splits, customary_names

EXAMPLE = """
python run_ner.py --init_checkpoint=google-bert/bert-base-cased --learning_rate=5e-5 --num_train_epochs=3 \\
    --do_train --do_predict --data_dir=BC5CDR-chem --output_dir=results/chem
python run_ner.py --init_checkpoint=dslim/bert-base-NER --predict_file=words.txt --output_dir=results/tags
"""


def define(flags: Flags) -> None:
    flags.group("Data")
    fine_tuning_flags.define_files(flags)
    flags.integer(
        "word_column", None, "The column with the words, from 1. Default: the first with text.", minimum=1
    )
    flags.integer(
        "tag_column", None, "The column with the tags. Default: the last with O, B- and I-.", minimum=1
    )
    fine_tuning_flags.define(flags, epochs=10, batch_size=64, learning_rate=5e-6, optimizer_type="adam")
    flags.ignored(others=("task_name",))


def run(flags: Flags) -> None:
    splits = Splits(
        flags.data_dir, customary_names("tsv", "txt", "conll"), fine_tuning_flags.given_files(flags)
    )
    config, paths = fine_tuning_flags.to_config(flags, splits)
    world, start, inputs = fine_tuning_flags.begin(flags, config, paths)

    from bert_recipe.tasks.tagging import Tagging
    from bert_recipe.training.trainer import run_task

    with world.failing_together():
        task = Tagging(start, inputs, flags.encoding, flags.word_column, flags.tag_column)
    run_task(task, config, world)
