"""The GPU benchmark from end to end on a CPU, in environments that have no TensorFlow."""

import dataclasses
import json
import math
import shutil
import subprocess

import numpy as np
import pytest

from benchmarks import peer_environments
from benchmarks.gpu.comparison import compare
from benchmarks.gpu.folder import Program, seeded_weight, sketch
from tests import processes
from tests.benchmarks import toy


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("packed")
    sizes = "--configs", toy.config_file(scratch), "--lengths=32", "--tokens=128"
    processes.run("-m", "benchmarks.gpu.pack", scratch / "folder", *sizes)
    return scratch / "folder"


def run(folder, output, *flags):
    command = [peer_environments.jax(), "-m", "benchmarks.gpu.run", folder, f"--output={output}", *flags]
    # torch.compile traces the peer, but makes no kernels: a CPU's take a minute, and are not a GPU's.
    # Its threads would spin while other tests have the cores.
    environment = processes.environment(TORCH_COMPILE_OVERRIDE_BACKENDS=">=0:aot_eager", OMP_NUM_THREADS="1")
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not result.stderr
    return result, json.loads((output / "results.json").read_text())["parts"]


@pytest.mark.torch
@pytest.mark.slow
def test_every_part_gives_figures(packed, tmp_path):
    result, parts = run(packed, tmp_path, "--device=cpu", f"--peer_python={peer_environments.pytorch()}")
    assert result.returncode == 0, result.stdout
    assert parts["check_fp16_32"]["passed"]
    assert parts["check_bf16_32"]["passed"]
    for contender in ("ours", "eager", "compiled"):
        figures = parts[f"toy_32_{contender}"]
        # Untrained, each guesses evenly among the pieces and between the two classes.
        assert figures["first_loss"] == pytest.approx(math.log(500) + math.log(2), abs=0.15)
        assert f"{128 / figures['train_seconds']:,.0f}" in result.stdout
    assert "Our speed over the faster peer" in (tmp_path / "report.txt").read_text()


@pytest.mark.torch
def test_a_step_with_a_wrong_derivative_fails_the_check(packed, tmp_path):
    path = shutil.copytree(packed, tmp_path / "folder") / "check_fp16_32.step.json.gz"
    program = Program.load(path)
    # Only GELU's backward pass doubles anything, so the loss stays right.
    text = program.text.replace("dense<2.000000e+00> : tensor<f32>", "dense<1.000000e+00> : tensor<f32>")
    dataclasses.replace(program, text=text).save(path)
    result, parts = run(path.parent, tmp_path, "--device=cpu", "--only=check_fp16*")
    assert result.returncode == 1
    assert "check_fp16_32: FAILED" in result.stdout
    assert parts["check_fp16_32"]["loss_error"] < parts["check_fp16_32"]["loss_limit"]


@pytest.mark.torch
def test_the_cpu_never_stands_in_for_a_missing_gpu(packed, tmp_path):
    result, parts = run(packed, tmp_path, "--only=peak", "--seconds=30")
    assert result.returncode == 1
    assert "JAX finds no GPU" in parts["peak"]["error"]


@pytest.mark.parametrize(
    ("name", "factor", "passes"),
    [("small", 1.05, True), ("small", 1.07, False), ("small", np.nan, False), ("loss", 1.01, False)],
)
def test_one_wrong_value_fails_the_comparison(name, factor, passes):
    expected = {"loss": np.float32(7), "large": np.full(9, 10.0), "small": np.full(9, 0.1)}
    assert compare(expected | {name: expected[name] * factor}, expected, "bf16")["passed"] == passes


def test_a_sketch_keeps_distances():
    gradient = seeded_weight("gradient", (1000, 300))
    one_row = np.zeros_like(gradient)
    one_row[-1] = 1
    for error in (one_row, np.ones_like(gradient), gradient[::-1]):
        distance = np.linalg.norm(sketch(gradient + error) - sketch(gradient))
        assert distance == pytest.approx(np.linalg.norm(error), rel=0.05)
