"""Whatever strikes one rank ends the whole job, and leaves no process behind."""

import contextlib
import json
import os
import re

import psutil
import pytest

from tests import processes, synthetic
from tests.training import runs


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("SIGKILL", "non-zero status"),
        ("raise", "a bug on one rank"),
        ("hang", "made no progress|Lost contact"),
        pytest.param("SIGSTOP", "made no progress|Lost contact", marks=pytest.mark.slow),
    ],
)
def test_a_failed_rank_ends_the_job(tmp_path, mishap, message):
    limit = 20 if mishap in ("hang", "SIGSTOP") else None
    argv = runs.as_argv(tmp_path / "run", **runs.toy_run(tmp_path), stall_timeout_secs=limit)
    (tmp_path / "jobs.json").write_text(json.dumps({"job": {"argv": argv, "mishap": mishap, "at": 1}}))
    result = processes.run("-m", "tests.training.jobs", tmp_path, ranks=2, check=False)
    errors = "".join(path.read_text() for path in tmp_path.glob("errors-*.json"))
    assert f"struck by {mishap}" in result.stdout
    assert result.returncode != 0
    assert re.search(message, result.stdout + errors), result.stdout
    for path in tmp_path.glob("pid-*"):
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(int(path.read_text())).wait(30)


@pytest.fixture(scope="module")
def agreed(tmp_path_factory):
    """Faults that the ranks must meet together, in one launch."""
    folder = tmp_path_factory.mktemp("agreed")
    flags = runs.toy_run(folder)
    cut = synthetic.write_records(folder / "cut", (8, 8))
    os.truncate(cut / "part-1.tfrecord", 500)
    # An overflowing rate makes the weights, and so every later gradient, infinite.
    diverging = {"use_fp16": True, "init_loss_scale": 8, "max_skips_at_floor": 3, "save_checkpoints_steps": 1}
    diverging |= {"learning_rate": 1e30, "num_warmup_steps": 0}
    jobs = {
        "cut shard": {"argv": runs.as_argv(folder / "a", **flags | {"input_files_dir": cut})},
        "drift": {
            "argv": runs.as_argv(folder / "drift", **flags, save_checkpoints_steps=2, keep_checkpoint_max=1),
            "mishap": "drift",
            "at": 3,
        },
        "last bit": {
            "argv": runs.as_argv(folder / "last bit", **flags, save_checkpoints_steps=2),
            "mishap": "last bit",
            "at": 3,
        },
        "diverged": {"argv": runs.as_argv(folder / "diverged", **flags | diverging)},
    }
    errors, output = runs.pretrain_on_ranks(2, folder, jobs)
    assert all(first == second for first, second in errors.values())
    return folder, {name: messages[0] for name, messages in errors.items()}, output


def test_a_shard_that_only_one_rank_indexes_is_named_by_all(agreed):
    assert re.search(r"part-1.tfrecord is damaged: .* cut short.*On rank 1", agreed[1]["cut shard"])


def test_replicas_that_differ_in_their_last_bits_are_made_equal_and_go_on(agreed):
    folder, errors, output = agreed
    assert errors["last bit"] is None
    assert (
        output.count("only rounding, so all ranks take rank 0's state") == 1
    )  # Later saves find them equal.
    assert runs.saved_steps(folder / "last bit") == [2, 4, 6, 8, 10]


def test_a_real_divergence_saves_deletes_nothing_and_stops(agreed):
    folder, errors, _ = agreed
    assert re.search(r"Rank 1's .*adam_v differs from rank 0's .* saved as .*model.ckpt-4", errors["drift"])
    assert runs.saved_steps(folder / "drift") == [2, 4]


def test_endless_nans_stop_at_the_floor_and_name_the_last_checkpoint(agreed):
    folder, errors, output = agreed
    assert "not finite for 3 batches in a row at the loss scale's floor" in errors["diverged"]
    assert f"checkpoint is {folder}/diverged/model.ckpt-1." in errors["diverged"]
    assert re.findall(r"The loss scale is now (\d+)", output) == ["4", "2", "1", "1", "1", "1"]
