"""Starts the product as users do: as a process, alone or on real Horovod ranks."""

import os
import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent


def command(*arguments, ranks=None):
    """`python ARGUMENTS`, under `horovodrun` if `ranks` is given."""
    launcher = [BIN / "horovodrun", "--gloo", "--start-timeout", 300, "-np", ranks] if ranks else []
    return [str(word) for word in (*launcher, sys.executable, *arguments)]


def environment(**variables):
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "PYTHONPATH": str(REPO), **variables}


def run(*arguments, ranks=None, check=True, cwd=REPO, env=None, timeout=800):
    """Runs to the end. The result's `stdout` holds both output streams."""
    result = subprocess.run(
        command(*arguments, ranks=ranks),
        cwd=cwd,
        env=environment(**(env or {})),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    if check:
        assert result.returncode == 0, result.stdout
    return result
