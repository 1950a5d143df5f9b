"""Fine-tunes BERT to answer questions with a span of a passage, as in SQuAD 1.1 and 2.0, and scores it.

Rerun the same command to resume.
"""

import dataclasses

from bert_recipe.cli import fine_tuning_flags
from bert_recipe.cli.flags import Flags
from bert_recipe.data.labelled.splits import Splits
from bert_recipe.errors import UserError

EXAMPLE = """
python run_squad.py --init_checkpoint=google-bert/bert-base-uncased --learning_rate=3e-5 \\
    --train_file=train-v1.1.json --predict_file=dev-v1.1.json --output_dir=results/squad
"""


def define(flags: Flags) -> None:
    flags.group("Data")
    flags.path("train_file", "The questions to train on: SQuAD's JSON, or JSON Lines.")
    flags.path("predict_file", "The questions to answer. They are scored if the file has answers.")
    flags.integer("doc_stride", 128, "Pieces between the starts of a passage's windows.", minimum=1)
    flags.integer("max_query_length", 64, "A question is cut to this many pieces.", minimum=1)
    flags.group("Answers")
    flags.integer("n_best_size", 20, "Spans for each question in nbest_predictions.json.", minimum=1)
    flags.integer("max_answer_length", 30, "The most pieces in an answer.", minimum=1)
    flags.boolean("version_2_with_negative", False, "A question may have no answer.")
    flags.real(
        "null_score_diff_threshold", 0.0, "Give no answer if that outscores the best span by more than this."
    )
    flags.string("eval_script", None, "Accepted and never run, because the scorer is built in.")
    fine_tuning_flags.define(
        flags, max_seq_length=384, batch_size=8, learning_rate=5e-6, optimizer_type="adam"
    )


def run(flags: Flags) -> None:
    if not flags.predict_file and (flags.do_eval or flags.eval_every_steps):
        raise UserError("Evaluation needs data. Pass --predict_file.")
    if flags.given("eval_batch_size"):
        flags.set_default("predict_batch_size", flags.eval_batch_size)
    # The questions to predict are the held-out ones.
    held_out = flags.predict_file
    splits = Splits(None, {}, {"train": flags.train_file, "eval": held_out, "predict": held_out})
    config, paths = fine_tuning_flags.to_config(flags, splits)
    if "eval" in paths:
        paths["predict"] = paths.pop("eval")
    world, start, inputs = fine_tuning_flags.begin(flags, config, paths)

    from bert_recipe.tasks.answer_spans import Decoder
    from bert_recipe.tasks.question_answering import QuestionAnswering
    from bert_recipe.training.trainer import run_task

    decoder = Decoder(
        flags.n_best_size,
        flags.max_answer_length,
        flags.version_2_with_negative,
        flags.null_score_diff_threshold,
    )
    with world.failing_together():
        task = QuestionAnswering(
            start, inputs, decoder, doc_stride=flags.doc_stride, max_query_length=flags.max_query_length
        )
        if not (flags.do_eval or task.has_references):
            config = dataclasses.replace(config, do_eval=False)
        if config.do_eval or config.eval_every_steps:
            task.require_references()
    task.evaluates_last = config.do_eval
    run_task(task, config, world)
