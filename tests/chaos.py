"""Kills a 2-rank fp16 run at seeded random moments, and checks that it ends as the unbroken run does.

python -m tests.chaos --kills=50
"""

import argparse
import collections
import contextlib
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests import processes
from tests.training import runs

MOMENTS = ("saving", "training", "saving", "training", "starting")
UPDATES_PER_KILL = 8


def start(argv, log):
    command = processes.command(processes.REPO / "run_pretraining.py", *argv, ranks=2)
    return subprocess.Popen(
        command, env=processes.environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
    )


def wait_until(condition, job):
    while not condition():
        assert job.poll() is None, "the job ended before it could be killed"
        time.sleep(0.0005)


def ranks_of(job):
    family = psutil.Process(job.pid).children(recursive=True)
    with contextlib.suppress(psutil.Error):
        return [p for p in family if "HOROVOD_RANK" in p.environ() and not p.children()]
    return []


def kill_at(moment, job, folder, rng):
    """Kills rank 0, which saves, or rank 1, or both. Returns whether a save was cut short."""
    log = folder / "bert_dllog.json"

    def updates_logged():
        return log.read_text().count("grad_norm") if log.exists() else 0

    before = updates_logged()
    wait_until(lambda: time.sleep(0.2) or len(ranks_of(job)) == 2, job)
    ranks = sorted(ranks_of(job), key=lambda process: process.environ()["HOROVOD_RANK"])
    if moment == "starting":
        time.sleep(rng.uniform(0, 4))
    else:
        wanted = before + rng.randint(1, 4)
        wait_until(lambda: time.sleep(0.01) or updates_logged() >= wanted, job)
    if moment == "saving":
        # What an earlier kill left there has been removed by the time that a later checkpoint exists.
        newest = runs.saved_steps(folder)[-1:]
        wait_until(lambda: runs.saved_steps(folder)[-1:] != newest, job)
        wait_until((folder / ".staging").exists, job)
    time.sleep(rng.uniform(0, 0.004 if moment == "saving" else 0.05))
    for rank in ranks[:1] if moment == "saving" else rng.choice([ranks[:1], ranks[1:], ranks]):
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.kill()
    assert job.wait(120) != 0
    assert not psutil.wait_procs(ranks, 30)[1], "a rank outlived its job"
    return moment != "starting" and (folder / ".staging").exists()


def survive(kills, seed, scratch):
    """Returns how many kills struck at each kind of moment."""
    flags = runs.toy_run(scratch) | {
        "num_train_steps": UPDATES_PER_KILL * kills + 20,
        "num_accumulation_steps": 2,
    }
    # The scale keeps growing into overflows, so that skips are part of what must be repeated.
    flags |= {"use_xla": True, "use_fp16": True, "init_loss_scale": 2**18, "loss_scale_period": 3}
    flags |= {"save_checkpoints_steps": 2, "keep_checkpoint_max": 2, "learning_rate": 1e-3}
    rng, struck = random.Random(seed), collections.Counter()
    argv = runs.as_argv(scratch / "killed", **flags)
    with (scratch / "output.txt").open("w") as log:
        for number in range(kills):
            moment = MOMENTS[number % len(MOMENTS)]
            job = start(argv, log)
            try:
                cut_a_save = kill_at(moment, job, scratch / "killed", rng)
            finally:
                job.terminate()
            struck["inside a save" if cut_a_save else "starting" if moment == "starting" else "training"] += 1
            print(
                f"kill {number + 1}: checkpoints {runs.saved_steps(scratch / 'killed')}, {dict(struck)}",
                flush=True,
            )
        assert start(argv, log).wait() == 0
        assert start(runs.as_argv(scratch / "unbroken", **flags), log).wait() == 0
    assert "cannot be read" not in (scratch / "output.txt").read_text(), "a kill left a damaged checkpoint"
    assert runs.tensors(scratch / "unbroken")["skipped_updates"] > 0
    runs.assert_identical(scratch / "killed", scratch / "unbroken")
    return struck


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    # Every restart would compile the same programs.
    os.environ.setdefault("TF_XLA_FLAGS", f"--tf_xla_persistent_cache_directory={folder}")
    print(f"Working in {folder}", flush=True)
    print(f"Bit-identical after these kills: {dict(survive(options.kills, options.seed, folder))}")
