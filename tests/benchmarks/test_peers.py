"""Peers stay out of the training environment, and one that cannot run is named and skipped."""

import sys
from pathlib import Path

import pytest

from benchmarks import training
from benchmarks.timing import Timing, time_updates
from benchmarks.workloads import Workload
from tests.launch.scripts import run_script


def test_all_tests_install_no_peer_into_the_training_environment(tmp_path):
    python = tmp_path / "bin" / "python"
    python.parent.mkdir()
    python.write_text(f"""#!/bin/sh
echo "$PYTHONPATH: $*" >>{tmp_path}/calls
case $* in *peer_environments) echo /peers/packages ;; esac
""")
    python.chmod(0o755)
    assert run_script("test.sh", "--all", VENV=tmp_path, PYTHONPATH="").returncode == 0
    *set_up, tests = (tmp_path / "calls").read_text().splitlines()
    assert [call.split()[-1] for call in set_up if "pip install" in call] == [".", ".[dev]"]
    assert not any(call.startswith("/peers") for call in set_up)
    assert tests.startswith("/peers/packages: -m pytest")


class WithoutACompiler(Workload):
    def ours(self, name):
        return Timing(3, 1, 1)

    def pytorch(self, mode):
        if mode == "compiled":
            return time_updates([sys.executable, "-c", "exit('no C++ compiler')"], "update done", 1)
        return Timing(2, 1, 1)


@pytest.mark.parametrize(("on_gpu", "reason"), [(False, "needs Python 3.7"), (True, "needs CUDA 10")])
def test_the_benchmark_runs_the_peers_that_it_can(on_gpu, reason, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path))
    timings = training.time_contenders(WithoutACompiler("tiny", Path(), 1, 2, tmp_path, on_gpu), rounds=2)
    assert list(timings) == ["ours", "tuned, eager", "stock"]
    google, compiled = capsys.readouterr().out.split("Skipped the peer ")[1:]
    assert google.startswith('"Google\'s"')
    assert reason in google
    assert compiled.startswith('"tuned, compiled"')
    assert "no C++ compiler" in compiled
