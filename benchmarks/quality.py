"""How much each recipe learns from a budget of tokens, and for what CPU time.

    python -m benchmarks.quality --text=FILES --vocab_file=FILE --judge="COMMAND" --output_dir=DIR [TRIAL ...]

Each trial is one `bert-recipe train`. A finished one is not run again, so trials may be added to a folder, or
run side by side. Choose between settings by the held-out loss, which is on a part of `--text`. The judge is
for the verdict alone: its command gets the export's folder in place of {}, and prints a loss first.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.figure
import numpy as np

from benchmarks.fine_tuning import sst2_accuracies
from benchmarks.training import Figure
from bert_recipe.training.history import read_history

SHORT, LONG = 2_500_000, 25_000_000
_TOKENS_PER_UPDATE, _EVALUATIONS = 4096, 5
_SST2_RATE = 1e-3  # The best for both recipes' tiny models, on sentences held out of SST-2's training set.


class Trial(NamedTuple):
    recipe: str
    flags: str = ""
    tokens: int = SHORT
    size: str = "tiny"


ABLATIONS = {
    "no_window": "--window_ramp=off",
    "adam": "--optimizer_type=adam --learning_rate=2.5e-3",
    "no_bias": "--nofrequency_bias",
    "mask_15": "--masked_lm_prob=0.15",
    "bert": "--bert_config_file=tiny --noneighbour_init",
    "bert_neighbours": "--bert_config_file=tiny",
}
TRIALS = {
    "modern": Trial("modern"),
    **{f"modern_seed_{seed}": Trial("modern", f"--seed={seed}") for seed in (1, 2)},
    "modern_long": Trial("modern", tokens=LONG),
    "modern_mini": Trial("modern", size="mini"),
    **{precision: Trial("modern", f"--use_{precision}") for precision in ("fp16", "bf16")},
    **{name: Trial("modern", flags) for name, flags in ABLATIONS.items()},
    **{
        f"adam_{rate}": Trial("modern", f"--optimizer_type=adam --learning_rate={rate}")
        for rate in ("1.25e-3", "5e-3", "1e-2")
    },
    **{f"{name}_long": Trial("modern", flags, LONG) for name, flags in ABLATIONS.items()},
    # Without pairs, classic reads the same store, and spends nothing on a task that is not judged.
    **{
        f"classic_{rate}": Trial("classic", f"--nonext_sentence --learning_rate={rate}")
        for rate in ("5e-3", "1e-2", "2e-2")
    },
    "classic_long": Trial("classic", "--nonext_sentence --learning_rate=1e-2", LONG),
    "classic_mini": Trial("classic", "--nonext_sentence", size="mini"),
}
Results = dict[str, dict[str, Any]]


def run(trial: Trial, folder: Path, options: argparse.Namespace) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # A resumed run's CPU time would be too low.
    command = [sys.executable, "-m", "bert_recipe", "train", f"--output_dir={folder}"]
    command += f"--text={options.text}", f"--vocab_file={options.vocab_file}", f"--recipe={trial.recipe}"
    command += f"--model_size={trial.size}", f"--num_train_tokens={trial.tokens}", "--", *trial.flags.split()
    command += [f"--eval_every_steps={trial.tokens // _TOKENS_PER_UPDATE // _EVALUATIONS}"]
    command += ["--nokeep_compiled_programs"]  # Each trial pays for its own.
    before = os.times()
    subprocess.run(command, check=True)
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    history = read_history(str(folder))
    (steps, losses), (logged, tokens) = history.held_out("masked_lm_loss"), history.training("tokens")
    judge = [word.replace("{}", str(folder / "model")) for word in shlex.split(options.judge)]
    result = {
        "tokens": np.interp(steps, [0, *logged], [0, *tokens]).tolist(),
        "held_out": losses,
        "cpu_seconds": seconds,
        "judged": float(subprocess.check_output(judge).split()[0]),
    }
    (folder / "result.json").write_text(json.dumps(result))


def fine_tune(folder: Path, sst2_dir: str) -> None:
    result = json.loads((folder / "result.json").read_text())
    if "sst2" not in result:
        result["sst2"] = list(sst2_accuracies(str(folder / "model"), sst2_dir, folder, rate=_SST2_RATE))
        (folder / "result.json").write_text(json.dumps(result))


def verdicts(results: Results) -> Iterator[Figure]:
    """The targets whose trials have been run."""
    loss = {name: result["judged"] for name, result in results.items()}
    seeds = [value for name, value in loss.items() if name.partition("_seed")[0] == "modern"]
    if len(seeds) == 3:
        yield Figure("tiny, 2.5 million tokens: mean of three seeds", statistics.fmean(seeds), most=4.1)
        yield Figure("tiny, 2.5 million tokens: worst seed", max(seeds), most=4.2)
    if "modern_long" in loss:
        yield Figure("tiny, 25 million tokens", loss["modern_long"], most=3.2)
    if seeds and "modern_mini" in loss:
        yield Figure("mini, 2.5 million tokens", loss["modern_mini"], most=statistics.fmean(seeds))
    for precision in {"fp16", "bf16"} & loss.keys() if "modern" in loss else ():
        yield Figure(f"{precision}: distance from float32", abs(loss[precision] - loss["modern"]), most=0.05)


def plot(results: Results, path: Path) -> None:
    figure = matplotlib.figure.Figure(figsize=(11, 4), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for name, result in results.items():
        if "_seed" not in name:
            tokens, losses = np.array(result["tokens"]), result["held_out"]
            style = "--" if name.startswith("classic") else "-"
            by_tokens.plot(tokens, losses, style, label=name)
            by_time.plot(tokens / tokens[-1] * result["cpu_seconds"], losses, style)
    by_tokens.set(xscale="log", xlabel="tokens", ylabel="held-out loss")
    by_time.set(xscale="log", xlabel="CPU-seconds, with start-up spread over the run")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag in ("--text", "--vocab_file", "--judge"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument(
        "--sst2_dir", help="GLUE's SST-2, to fine-tune each trial's model on, with three seeds"
    )
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=f"Default: {' '.join(TRIALS)}")
    options = parser.parse_args()
    if unknown := set(options.trials) - TRIALS.keys():
        parser.error(f"there is no trial {', '.join(sorted(unknown))}")
    files = {name: options.output_dir / name / "result.json" for name in TRIALS}
    for name in options.trials:
        if not files[name].exists():
            run(TRIALS[name], files[name].parent, options)
        if options.sst2_dir:
            fine_tune(files[name].parent, options.sst2_dir)
    results = {name: json.loads(path.read_text()) for name, path in files.items() if path.exists()}
    plot(results, options.output_dir / "quality.png")
    print(f"{'trial':<16}{'held-out':>9}{'judged':>9}{'CPU-seconds':>13}  SST-2")
    for name, one in results.items():
        row = f"{name:<16}{one['held_out'][-1]:>9.3f}{one['judged']:>9.3f}{one['cpu_seconds']:>13.0f} "
        print(row, *(f"{accuracy:.3f}" for accuracy in one.get("sst2", ())))
    figures = list(verdicts(results))
    print(*figures, sep="\n")
    sys.exit(not all(figure.holds for figure in figures))


if __name__ == "__main__":
    main()
