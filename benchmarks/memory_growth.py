"""Checks that a rank's memory stays flat over 5,000 updates with checkpoints and evaluations.

python -m benchmarks.memory_growth
"""

import re
import subprocess
import sys
import tempfile

import psutil

from benchmarks.launching import pretraining_command

UPDATES, SETTLED, MOST_GROWTH = 5000, 1000, 0.02


def main() -> None:
    resident = {}
    with tempfile.TemporaryDirectory() as folder:
        command = pretraining_command(
            f"--output_dir={folder}",
            f"--num_train_steps={UPDATES + 1}",
            "--train_batch_size=1",
            "--learning_rate=1e-4",  # At the demo's own rate, batches of one diverge.
            "--horovod",
            "--use_fp16",
            "--display_loss_steps=500",
            "--save_checkpoints_steps=100",
            "--eval_every_steps=250",
        )
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
            for line in demo.stdout or ():
                if (match := re.match(r"step (\d+)/", line)) and (step := int(match[1])) <= UPDATES:
                    # Without mapped libraries, whose pages the kernel may drop and so hide a leak.
                    memory = psutil.Process(demo.pid).memory_info()
                    resident[step] = memory.rss - memory.shared
                    print(f"step {step}: {resident[step] / 1e6:.1f} MB", flush=True)
    if demo.returncode:
        sys.exit("The run failed.")
    growth = resident[UPDATES] / resident[SETTLED] - 1
    print(f"Growth from step {SETTLED} to {UPDATES}: {growth:+.2%}; the limit is {MOST_GROWTH:.0%}.")
    sys.exit(growth > MOST_GROWTH)


if __name__ == "__main__":
    main()
