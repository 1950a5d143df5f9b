"""Runs a module of this package on real ranks. Each rank leaves what it saw in a JSON file."""

import json
import sys
from pathlib import Path

from tests import processes


def launch(module, ranks, folder, **options):
    """The finished job, and each rank's findings."""
    job = processes.run("-m", f"tests.point_to_point.{module}", folder, ranks=ranks, **options)
    paths = [folder / f"{rank}.json" for rank in range(ranks)]
    assert all(path.exists() for path in paths), job.stdout
    return job, [json.loads(path.read_text()) for path in paths]


def report(rank, findings):
    text = json.dumps(findings, default=lambda tensor: tensor.numpy().astype(float).tolist())
    Path(sys.argv[1], f"{rank}.json").write_text(text)


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
