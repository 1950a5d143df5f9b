"""Training progress for a person: a bar on a terminal, and plain lines anywhere else."""

import datetime
import sys
from collections.abc import Mapping
from typing import Any

from rich import progress as bars
from rich.console import Console

from bert_recipe.distributed import launcher


class Progress:
    def __init__(self, first_step: int, steps: int, global_batch_size: int) -> None:
        self._steps = steps
        self._global_batch_size = global_batch_size
        self._bar = None
        # Open MPI gives its ranks a terminal even when its own output is a file.
        if sys.stdout.isatty() and not launcher.placement():
            columns = bars.MofNCompleteColumn(), bars.BarColumn(None), bars.TextColumn("{task.description}")
            self._bar = bars.Progress(*columns, console=Console(), refresh_per_second=2, expand=True)
            self._task = self._bar.add_task("compiling", total=steps, completed=first_step)
            self._bar.start()

    def show(self, step: int, data: Mapping[str, Any]) -> None:
        speed = data["throughput_train"]
        left = datetime.timedelta(seconds=round((self._steps - step) * self._global_batch_size / speed))
        parts = [f"loss {data['avg_loss_step']:.4f}"]
        if "loss_scaler" in data:
            parts.append(f"scale {data['loss_scaler']}")
        parts += [f"skips {data['skipped_updates']}", f"{speed:,.1f} seq/s", f"{left} left"]
        if self._bar:
            self._bar.update(self._task, completed=step, description="  ".join(parts))
        else:
            print(f"step {step}/{self._steps}  {'  '.join(parts)}", flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
