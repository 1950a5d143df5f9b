"""Trains the tiny model from scratch in each precision, and compares its held-out loss with the original's.

    python -m benchmarks.convergence --records=FOLDER [--modes=float32,fp16]

FOLDER holds `train_128` and `eval_128`. Finished runs in --output_dir are reused, and cut ones resumed.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.launching import REPO, pretraining_command

# The original reached a loss of 6.98 and an accuracy of 0.126.
MAX_LOSS, MIN_ACCURACY, MAX_DISTANCE_FROM_FLOAT32 = 7.05, 0.115, 0.01
SETTINGS = (
    f"--bert_config_file={REPO / 'configs/bert_tiny.json'}",
    *("--optimizer_type=lamb", "--global_batch_size=32", "--learning_rate=1e-2"),
    *("--num_train_steps=700", "--num_warmup_steps=70", "--init_loss_scale=4096"),
    *(
        "--max_eval_steps=0",
        "--display_loss_steps=50",
        "--save_checkpoints_steps=100",
        "--keep_checkpoint_max=1",
    ),
)
MODES = {  # Ranks and flags.
    "float32": (1, ()),
    "fp16": (2, ("--use_fp16",)),
    "manual_fp16": (1, ("--manual_fp16",)),
    "bf16": (1, ("--use_bf16",)),
}


def train(mode: str, records: Path, folder: Path) -> dict[str, float]:
    ranks, flags = MODES[mode]
    results = folder / "eval_results.txt"
    if not results.exists():
        data = f"--input_files_dir={records / 'train_128'}", f"--eval_files_dir={records / 'eval_128'}"
        layout = f"--train_batch_size={32 // ranks}", f"--output_dir={folder}"
        subprocess.run(pretraining_command(*SETTINGS, *data, *layout, *flags, ranks=ranks), check=True)
    return {name: float(value) for name, _, value in map(str.split, results.read_text().splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--modes", default=",".join(MODES))
    parser.add_argument("--output_dir", type=Path, default=REPO / "results/convergence")
    options = parser.parse_args()

    results = {
        mode: train(mode, options.records, options.output_dir / mode) for mode in options.modes.split(",")
    }
    passed = True
    for mode, metrics in results.items():
        loss, accuracy = metrics["masked_lm_loss"], metrics["masked_lm_accuracy"]
        good = loss <= MAX_LOSS and accuracy >= MIN_ACCURACY
        line = f"{mode:<12} ranks {MODES[mode][0]}  loss {loss:.4f}  accuracy {accuracy:.4f}"
        if "float32" in results:
            distance = loss / results["float32"]["masked_lm_loss"] - 1
            good &= abs(distance) <= MAX_DISTANCE_FROM_FLOAT32
            line += f"  {distance:+.2%} from float32"
        print(f"{line}  {'passed' if good else 'FAILED'}")
        passed &= good
    sys.exit(not passed)


if __name__ == "__main__":
    main()
