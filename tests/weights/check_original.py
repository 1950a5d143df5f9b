"""Google's own programs, on TensorFlow 1.15, run a `tf1` export and agree with ours.

This needs Python 3.7, so it runs only when named: pytest tests/weights/check_original.py
"""

import json
import os
import subprocess

import numpy as np
import pytest

from benchmarks import peer_environments
from bert_recipe.cli.main import run_command
from tests import processes, synthetic
from tests.weights import toys


@pytest.fixture(scope="module")
def model_flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    source = toys.write_checkpoint(tmp_path_factory.mktemp("run"))
    run_command("export", [f"--checkpoint={source}", "--format=tf1", f"--output_dir={folder}"])
    names = {
        "init_checkpoint": "bert_model.ckpt",
        "bert_config_file": "bert_config.json",
        "vocab_file": "vocab.txt",
    }
    return [f"--{flag}={folder / name}" for flag, name in names.items()]


def run_original(program, *flags):
    command = [peer_environments.original(), "-m", f"bert.{program}", *flags]
    # TensorFlow 1.15 aborts on the XLA flags of a later version.
    environment = {name: value for name, value in os.environ.items() if "XLA_FLAGS" not in name}
    job = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert job.returncode == 0, job.stderr


def test_extract_features_writes_the_same_file(model_flags, tmp_path):
    (tmp_path / "in.txt").write_text(
        "W9 w5, w6 ||| w11\n\nw5 ||| w6 ||| w7\n" + "w7 " * 20 + "||| " + "w8 " * 20
    )
    flags = [*model_flags, f"--input_file={tmp_path / 'in.txt'}", "--layers=-1,0", "--max_seq_length=16"]
    run_original("extract_features", *flags, f"--output_file={tmp_path / 'theirs'}")
    run_command("extract-features", [*flags, f"--output_file={tmp_path / 'ours'}"])

    def read(name):
        """The file's structure without its numbers, and the numbers."""
        numbers, lines = [], (tmp_path / name).read_text().splitlines()
        return [
            json.loads(line, parse_float=lambda text: numbers.append(float(text))) for line in lines
        ], numbers

    (our_structure, ours), (their_structure, theirs) = read("ours"), read("theirs")
    assert our_structure == their_structure
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


def test_both_heads_score_the_same(model_flags, tmp_path):
    records = synthetic.write_records(tmp_path / "records") / "part-0.tfrecord"
    flags = [*model_flags[:2], "--do_eval", f"--input_file={records}", "--max_eval_steps=8"]
    flags += ["--max_seq_length=32", "--max_predictions_per_seq=5"]
    run_original("run_pretraining", *flags, f"--output_dir={tmp_path / 'theirs'}")
    processes.run("run_pretraining.py", *flags, "--nouse_xla", f"--output_dir={tmp_path / 'ours'}")

    def read(name):
        lines = (tmp_path / name / "eval_results.txt").read_text().splitlines()
        pairs = (line.split(" = ") for line in lines if line.startswith(("masked_lm", "next_sentence")))
        return {metric: float(value) for metric, value in pairs}

    assert len(read("theirs")) == 4
    assert read("ours") == pytest.approx(read("theirs"), abs=1e-5)
