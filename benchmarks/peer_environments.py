"""Virtual environments for the implementations that the benchmarks compare against.

Each is built on first use under `.peers/`, because their pins cannot live beside ours.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

_PEERS = Path(__file__).resolve().parent.parent / ".peers"


def original() -> Path:
    """The Python that has Google's `bert-tensorflow` on TensorFlow 1.15."""
    requirements = ["bert-tensorflow==1.0.4", "tensorflow==1.15.5", "protobuf<3.21"]
    return _environment("original", _find_python_37, requirements)


def pytorch() -> Path:
    """The Python that has `transformers` on PyTorch."""
    return _environment("pytorch", lambda: sys.executable, ["torch==2.13.0", "transformers>=5.27"])


def _environment(name: str, find_python: Callable[[], str], requirements: Sequence[str]) -> Path:
    folder = _PEERS / name
    python, receipt = folder / "bin" / "python", folder / "installed.txt"
    wanted = "\n".join(requirements)
    _PEERS.mkdir(exist_ok=True)
    with open(_PEERS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (python.exists() and receipt.exists() and receipt.read_text() == wanted):
            print(f"Installing {', '.join(requirements)} into {folder}", file=sys.stderr, flush=True)
            subprocess.run([find_python(), "-m", "venv", "--clear", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
            receipt.write_text(wanted)  # Last, so that an interrupted installation is made again.
    return python


def _find_python_37() -> str:
    """TensorFlow 1.15 has no wheel for a later Python."""
    pyenv_versions = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv") / "versions"
    candidates = [shutil.which("python3.7"), *sorted(pyenv_versions.glob("3.7*/bin/python"), reverse=True)]
    for candidate in filter(None, candidates):
        # pyenv's shim is on the PATH even when it would refuse to run that version.
        if subprocess.run([candidate, "--version"], capture_output=True).returncode == 0:
            return str(candidate)
    sys.exit("The original needs Python 3.7. Put python3.7 on the PATH, or run: pyenv install 3.7")
