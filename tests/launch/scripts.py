"""Runs the shell scripts, and reads back the commands that they print under DRY_RUN."""

import os
import re
import shlex
import subprocess

from tests.processes import BIN, REPO, environment

# A name that breaks a script which splits, globs or evaluates its input.
AWKWARD = 'it\'s "a" $HOME `id` & é*'
_SETTINGS = re.compile(
    r"(DATA|RESULTS)_DIR|(PHASE\d?|ADAM)(_DATA)?|PRESET|HOSTS|LAUNCHER.*|SLURM_.*|TARGET|.*IMAGE|DRY_RUN"
    r"|(NVIDIA|CUDA)_VISIBLE_DEVICES"
)


def script_environment(**variables):
    """The tests' own environment, without whatever the developer has set for real runs."""
    inherited = {name: value for name, value in environment().items() if not _SETTINGS.fullmatch(name)}
    return inherited | {"VIRTUAL_ENV": str(BIN.parent)} | {name: str(v) for name, v in variables.items()}


def script_command(name, *arguments):
    return [str(REPO / "scripts" / name), *map(str, arguments)]


def run_script(name, *arguments, cwd=os.sep, **variables):
    return subprocess.run(
        script_command(name, *arguments),
        cwd=cwd,
        env=script_environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def commands(name, *arguments, **options):
    result = run_script(name, *arguments, DRY_RUN=1, **options)
    assert result.returncode == 0, result.stderr
    return [shlex.split(line) for line in result.stdout.splitlines()]


def refusal(name, *arguments, **options):
    result = run_script(name, *arguments, **options)
    assert result.returncode == 1, result.stdout + result.stderr
    assert result.stderr.count("error: ") == 1, result.stderr
    return result.stderr
