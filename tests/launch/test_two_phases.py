"""The whole LAMB recipe through its script, on real ranks."""

import re
import signal
import subprocess
import time

import numpy as np
import pytest
import tensorflow as tf

from tests import synthetic
from tests.launch.scripts import AWKWARD, run_script, script_command, script_environment

LAMB = "run_pretraining_lamb.sh"
EMBEDDINGS = "bert/embeddings/word_embeddings"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / AWKWARD
    synthetic.write_records(folder / "short/train", counts=[32], length=128, predictions=20)
    synthetic.write_records(folder / "long/train", counts=[8], length=512, predictions=80)
    synthetic.write_records(folder / "long/eval", counts=[4], length=512, predictions=80, seed=1)
    synthetic.write_config(folder / "model.json")
    return folder


def arguments(ranks, steps):
    """Phase 2's rate is so low that its last weights show where it started."""
    phases = (2, 1, 2, 1e-2, 1e-7, "fp16", "false", ranks, 1, 1, steps, 5, 2, 2, "model.json")
    return (*phases, "--init_loss_scale=1024")


VARIABLES = {"PHASE1_DATA": "short", "PHASE2_DATA": "long", "RESULTS_DIR": "results"}


def test_both_phases_on_two_ranks(folder):
    result = run_script(LAMB, *arguments(ranks=2, steps=10), cwd=folder, LAUNCHER_ARGS="--gloo", **VARIABLES)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall("Ranks +2 on", result.stdout + result.stderr)) == 2

    earlier = tf.train.load_checkpoint(str(folder / "results/phase_1/model.ckpt-5"))
    first = tf.train.load_checkpoint(str(folder / "results/phase_1/model.ckpt-9"))
    second = tf.train.load_checkpoint(str(folder / "results/phase_2/model.ckpt-2"))
    assert second.get_tensor("global_step") == 2
    np.testing.assert_allclose(second.get_tensor(EMBEDDINGS), first.get_tensor(EMBEDDINGS), atol=1e-6)
    assert np.abs(earlier.get_tensor(EMBEDDINGS) - first.get_tensor(EMBEDDINGS)).max() > 1e-4
    assert "masked_lm_accuracy" in (folder / "results/phase_2/eval_results.txt").read_text()

    again = run_script(LAMB, *arguments(ranks=2, steps=10), cwd=folder, **VARIABLES)
    assert again.returncode == 0
    assert again.stderr.count("is complete") == 2


def test_a_signal_in_phase_1_saves_and_keeps_phase_2_from_starting(folder):
    results = folder / "results"
    command = script_command(LAMB, *arguments(ranks=1, steps=1_000_000))
    with subprocess.Popen(command, cwd=folder, env=script_environment(**VARIABLES)) as script:
        try:
            while not any(results.glob("phase_1/*.index")):
                assert script.poll() is None
                time.sleep(0.1)
        finally:
            script.send_signal(signal.SIGTERM)
    assert script.returncode == 75
    assert [path.name for path in results.iterdir()] == ["phase_1"]
    assert not (results / "phase_1/STOP").exists()


def test_a_failure_in_phase_1_keeps_phase_2_from_starting(folder):
    result = run_script(LAMB, *arguments(ranks=1, steps=10), "--no_such_flag", cwd=folder, **VARIABLES)
    assert result.returncode == 1
    assert result.stderr.count("error: ") == 1
    assert "no_such_flag" in result.stderr
    assert not (folder / "results/phase_2").exists()
