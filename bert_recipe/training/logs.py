"""The chief's callbacks: the log files, progress for a person, and the profiler."""

import datetime
import json
import logging
import os
import socket
import statistics
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from rich import progress as bars
from rich.console import Console

from bert_recipe import files
from bert_recipe.distributed import launcher
from bert_recipe.errors import UserError
from bert_recipe.training.callbacks import Callback, Update
from bert_recipe.training.config import TrainConfig
from bert_recipe.training.plan import Plan

logger = logging.getLogger(__name__)

LOG_NAME = "bert_dllog.json"
FORMAT_VERSION = 1

_LOSS = {"format": ":.4f", "GOAL": "MINIMIZE", "STAGE": "TRAIN"}
_SPEED = {"unit": "sequences/s", "format": ":.3f", "GOAL": "MAXIMIZE"}
_METADATA = {
    **dict.fromkeys(("mlm_loss", "nsp_loss", "avg_loss_step", "total_loss"), _LOSS),
    "throughput_train": _SPEED | {"STAGE": "TRAIN"},
    "throughput_val": _SPEED | {"STAGE": "VAL"},
}


class RunLog(Callback):
    """Appends to a DLLogger file and to TensorBoard's events, and shows progress.

    As in NVIDIA's recipe, an entry with a number for its `step` is an update, and any other has `[]`.
    """

    def __init__(self, config: TrainConfig) -> None:
        self._config, self._started = config, time.time()
        self._path = Path(config.logs.dllog_path or os.path.join(config.folder, LOG_NAME))
        self._events: tf.io.TFRecordWriter | None = None
        self._progress: Progress | None = None
        self._recent: list[Update] = []  # Since the last entry.
        self._last_loss: float | None = None
        # Totals from the second batch on, because the first pays for the compilation.
        self._batches, self._examples, self._seconds, self._seconds_waited = -1, 0, 0.0, 0.0
        self._drop_cut_line()
        for metric, metadata in _METADATA.items():
            self._line(type="METADATA", metric=metric, metadata=metadata)

    def on_start(self, plan: Plan, step: int) -> None:
        self._plan = plan
        start = {"log_format_version": FORMAT_VERSION, "first_step": step + 1}
        self._line(type="LOG", step=[], data=start | {"precision": self._config.precision.mode} | vars(plan))
        # Tells TensorBoard to forget what an interrupted run wrote beyond its checkpoint.
        self._event(step=step + 1, session_log=tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START))
        if self._config.logs.report_loss:
            self._progress = Progress(step, plan)

    def on_skip(self, update: Update) -> None:
        self._count(update)
        scale = f" The loss scale is now {update.metrics['loss_scale']:.0f}."
        logger.info(
            "Skipped a batch at step %d: its gradients were not finite.%s",
            *(update.step, scale if self._config.precision.scales_loss else ""),
        )

    def on_update(self, update: Update) -> None:
        self._count(update)
        if update.step % self._config.logs.display_loss_steps and update.step not in (1, self._plan.steps):
            return
        recent, self._recent, data = self._recent, [], dict[str, Any](update.metrics)
        seconds, scale = sum(one.seconds for one in recent), int(data.pop("loss_scale"))
        self._last_loss = statistics.fmean(one.metrics["total_loss"] for one in recent if one.applied)
        data |= {"loss_scaler": scale} if self._config.precision.scales_loss else {}
        data |= {
            "throughput_train": sum(one.batch_size for one in recent) / seconds,
            "avg_loss_step": self._last_loss,
            "learning_rate": f"{data['learning_rate']:.8g}",
            "tokens_per_second": sum(one.tokens for one in recent) / seconds,
        }
        self._line(type="LOG", step=update.step, data=data)
        self._scalars(update.step, data)
        if self._progress:
            self._progress.show(update.step, data)

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._line(type="LOG", step=[], data={"global_step": step, **metrics})
        self._scalars(step, {f"eval/{name}": value for name, value in metrics.items()})
        scores = {name: value for name, value in metrics.items() if name != "throughput_val"}
        results = {"global_step": str(step)} | {name: f"{value:.8g}" for name, value in scores.items()}
        lines = (f"{name} = {value}\n" for name, value in sorted(results.items()))
        files.write_atomically(os.path.join(self._config.folder, "eval_results.txt"), "".join(lines))
        shown = "  ".join(f"{name} {value:.4f}" for name, value in scores.items())
        logger.info("Evaluation at step %d: %s", step, shown)

    def on_end(self) -> None:
        if self._progress:
            self._progress.close()
        if self._batches > 0:
            speed = self._examples / self._seconds
            waiting = self._seconds_waited / self._seconds
            self._line(type="LOG", step=[], data={"throughput_train": speed, "input_wait_share": waiting})
        if self._last_loss is not None:
            self._line(type="LOG", step=[], data={"total_loss": self._last_loss})

    def _count(self, update: Update) -> None:
        self._recent.append(update)
        self._batches += 1
        if self._batches:
            self._examples += update.batch_size
            self._seconds += update.seconds
            self._seconds_waited += update.seconds_waited

    def _line(self, **entry: Any) -> None:
        now = datetime.datetime.now(datetime.UTC)
        elapsed = f"{now.timestamp() - self._started:.6f}"
        stamped = {"timestamp": str(now.timestamp()), "datetime": str(now), "elapsedtime": elapsed, **entry}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"DLLL {json.dumps(stamped, default=str)}\n")
        except OSError as error:
            raise UserError(f"Cannot write {self._path}: {error.strerror}. Rerun to resume.") from None

    def _scalars(self, step: int, data: Mapping[str, Any]) -> None:
        values = [{"tag": name, "simple_value": float(value)} for name, value in data.items()]
        self._event(step=step, summary=tf.compat.v1.Summary(value=values))

    def _event(self, **fields: Any) -> None:
        try:
            if not self._events:
                name = f"events.out.tfevents.{self._started:.6f}.{socket.gethostname()}.{os.getpid()}"
                os.makedirs(self._config.folder, exist_ok=True)
                self._events = tf.io.TFRecordWriter(os.fsencode(os.path.join(self._config.folder, name)))
                self._event(file_version="brain.Event:2")
            self._events.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())
            self._events.flush()
        except (OSError, tf.errors.OpError) as error:
            raise UserError(f"Cannot write TensorBoard's events: {error}. Rerun to resume.") from None

    def _drop_cut_line(self) -> None:
        """A full disk or a kill can leave half a line, which would break every reader of the file."""
        if self._path.is_file() and os.access(self._path, os.W_OK):
            with self._path.open("rb+") as file:
                start = file.seek(max(0, self._path.stat().st_size - (1 << 16)))
                whole, newline, rest = file.read().rpartition(b"\n")
                if rest and rest[:5] == b"DLLL "[: len(rest)]:
                    file.truncate(start + len(whole + newline))


class Progress:
    """A bar on a terminal, and plain lines anywhere else."""

    def __init__(self, first_step: int, plan: Plan) -> None:
        self._plan, self._bar = plan, None
        # Open MPI gives its ranks a terminal even when its own output is a file.
        if sys.stdout.isatty() and not launcher.placement():
            columns = bars.MofNCompleteColumn(), bars.BarColumn(None), bars.TextColumn("{task.description}")
            self._bar = bars.Progress(*columns, console=Console(), refresh_per_second=2, expand=True)
            self._task = self._bar.add_task("compiling", total=plan.steps, completed=first_step)
            self._bar.start()

    def show(self, step: int, data: Mapping[str, Any]) -> None:
        speed, steps = data["throughput_train"], self._plan.steps
        left = datetime.timedelta(seconds=round((steps - step) * self._plan.global_batch_size / speed))
        scale = f"scale {data['loss_scaler']}  " if "loss_scaler" in data else ""
        text = f"loss {data['avg_loss_step']:.4f}  {scale}skips {data['skipped_updates']}"
        text += f"  {speed:,.1f} seq/s  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=text)
        else:
            print(f"step {step}/{steps}  {text}", flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


class Profiler(Callback):
    """Writes a TensorBoard profile of the updates from `first` to `last`."""

    def __init__(self, folder: str, first: int, last: int) -> None:
        self._folder, self._steps, self._is_running = folder, range(first, last + 1), False

    def on_start(self, plan: Plan, step: int) -> None:
        self._set_running(step + 1 in self._steps)

    def on_update(self, update: Update) -> None:
        self._set_running(update.step + 1 in self._steps)

    def on_end(self) -> None:
        self._set_running(False)

    def _set_running(self, is_wanted: bool) -> None:
        if is_wanted != self._is_running:
            self._is_running = is_wanted
            tf.profiler.experimental.start(self._folder) if is_wanted else tf.profiler.experimental.stop()
