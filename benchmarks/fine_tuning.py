"""Fine-tunes Google's tiny BERT on real tasks, and checks the scores against their targets.

    python -m benchmarks.fine_tuning --sst2_dir=glue/SST-2 --squad_train=train.json --squad_dev=dev.json

The parts are sst2, sst2_fp16 (on two ranks) and squad (against `transformers`). Name some to run only those.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import peer_environments
from bert_recipe.data.labelled.questions import read_questions
from bert_recipe.tasks.answer_scores import score_answers

MODEL = "google/bert_uncased_L-2_H-128_A-2"
SEEDS = (1, 2, 3)
SST2_TARGET = 0.80
SQUAD_TOLERANCE = 2.0
# Both sides of the comparison take these flags.
SQUAD_SETTINGS = {
    "init_checkpoint": MODEL,
    "max_seq_length": 256,
    "doc_stride": 128,
    "train_batch_size": 16,
    "predict_batch_size": 32,
    "learning_rate": 3e-4,
    "num_train_epochs": 1,
    "warmup_proportion": 0.1,
    "seed": SEEDS[0],
}
OURS = [sys.executable, "-m", "bert_recipe"]
ADAMW = ["--optimizer_type=adam", "--bias_correction"]
BIN = Path(sys.executable).parent


def run(command: list[str], **flags: object) -> float:
    """Returns the CPU seconds that the command took."""
    before = _children_cpu_seconds()
    result = subprocess.run(
        [*command, *(f"--{name}={value}" for name, value in flags.items())],
        env={**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        sys.exit(result.stdout[-4000:])
    return _children_cpu_seconds() - before


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def sst2_accuracies(
    model: str, data_dir: str, folder: Path, ranks: int = 1, precision: str = "float32", rate: float = 1e-4
) -> Iterator[float]:
    launcher = ["horovodrun", "--start-timeout=300", "-np", str(ranks)] if ranks > 1 else []
    for seed in SEEDS:
        output = folder / f"sst2_{ranks}_{precision}_{seed}"
        run(
            [*launcher, *OURS, "classify", *ADAMW],
            task_name="sst-2",
            data_dir=data_dir,
            init_checkpoint=model,
            output_dir=output,
            learning_rate=rate,
            global_batch_size=32,
            train_batch_size=32 // ranks,
            num_train_epochs=1,
            warmup_proportion=0.1,
            use_fp16=precision == "fp16",
            seed=seed,
        )
        results = dict(line.split(" = ") for line in (output / "eval_results.txt").read_text().splitlines())
        yield float(results["eval_accuracy"])


def check_sst2(data_dir: str, folder: Path, ranks: int, precision: str) -> bool:
    title, accuracies = f"SST-2, {ranks} x {precision}", []
    for seed, accuracy in zip(SEEDS, sst2_accuracies(MODEL, data_dir, folder, ranks, precision), strict=True):
        accuracies.append(accuracy)
        print(f"{title}, seed {seed}: accuracy {accuracy:.4f}", flush=True)
    mean = statistics.fmean(accuracies)
    return verdict(f"{title}: mean {mean:.4f}, target at least {SST2_TARGET}", mean >= SST2_TARGET)


def check_squad(train_file: str, dev_file: str, folder: Path) -> bool:
    questions, f1s = read_questions(dev_file), []
    sides = {
        "bert-recipe": [*OURS, "squad", *ADAMW],
        "transformers": [str(peer_environments.pytorch()), "-m", "benchmarks.squad_peer"],
    }
    for name, command in sides.items():
        output = folder / f"squad_{name}"
        seconds = run(
            command, **SQUAD_SETTINGS, train_file=train_file, predict_file=dev_file, output_dir=output
        )
        scores = score_answers(questions, json.loads((output / "predictions.json").read_text()))
        f1s.append(scores["f1"])
        print(
            f"SQuAD, {name}: F1 {f1s[-1]:.2f}, EM {scores['exact_match']:.2f}, {seconds:.0f} CPU s",
            flush=True,
        )
    gap = f1s[0] - f1s[1]
    return verdict(
        f"SQuAD: F1 differs by {gap:+.2f}, target within {SQUAD_TOLERANCE}", abs(gap) <= SQUAD_TOLERANCE
    )


def verdict(text: str, is_met: bool) -> bool:
    print(f"{text}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def main() -> None:
    needs = {"sst2": ["sst2_dir"], "sst2_fp16": ["sst2_dir"], "squad": ["squad_train", "squad_dev"]}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(needs))
    parser.add_argument("--sst2_dir", help="GLUE's SST-2 folder.")
    parser.add_argument("--squad_train", help="SQuAD 1.1 questions to train on.")
    parser.add_argument("--squad_dev", help="SQuAD 1.1 questions to score on.")
    parser.add_argument("--results_dir", help="Keeps the runs, so that the same command resumes them.")
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part not in needs:
            parser.error(f"The parts are {', '.join(needs)}, and not {part}.")
        if not all(getattr(arguments, name) for name in needs[part]):
            parser.error(f"{part} needs --{' and --'.join(needs[part])}.")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.results_dir or scratch)
        checks = {
            "sst2": lambda: check_sst2(arguments.sst2_dir, folder, 1, "float32"),
            "sst2_fp16": lambda: check_sst2(arguments.sst2_dir, folder, 2, "fp16"),
            "squad": lambda: check_squad(arguments.squad_train, arguments.squad_dev, folder),
        }
        verdicts = [checks[part]() for part in arguments.parts]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
