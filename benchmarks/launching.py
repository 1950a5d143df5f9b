"""Starts the trainer as users do, and reads its log."""

import json
import sys
from pathlib import Path
from typing import Any

REPO = Path(__file__).resolve().parent.parent


def pretraining_command(*flags: str, ranks: int = 1) -> list[str]:
    horovodrun = Path(sys.executable).with_name("horovodrun")
    launcher = [str(horovodrun), "--start-timeout", "300", "-np", str(ranks)] if ranks > 1 else []
    return [*launcher, sys.executable, str(REPO / "run_pretraining.py"), *flags]


def log_entries(output_dir: Path) -> list[dict[str, Any]]:
    lines = (output_dir / "bert_dllog.json").read_text().splitlines()
    return [entry for line in lines if (entry := json.loads(line.removeprefix("DLLL ")))["type"] == "LOG"]
