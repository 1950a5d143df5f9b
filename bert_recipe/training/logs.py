"""A run's written record: a DLLogger file and TensorBoard events. Both are only ever appended to."""

import datetime
import json
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from bert_recipe.data import tfrecord
from bert_recipe.errors import UserError

LOG_NAME = "bert_dllog.json"
FORMAT_VERSION = 1

_LOSS = {"format": ":.4f", "GOAL": "MINIMIZE", "STAGE": "TRAIN"}
_SPEED = {"unit": "sequences/s", "format": ":.3f", "GOAL": "MAXIMIZE"}
_METADATA = {
    **dict.fromkeys(("mlm_loss", "nsp_loss", "avg_loss_step", "total_loss"), _LOSS),
    "throughput_train": _SPEED | {"STAGE": "TRAIN"},
    "throughput_val": _SPEED | {"STAGE": "VAL"},
}


def _append(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Checkpoints are whole; rerun to resume."
        ) from None


class RunLog:
    """As in the original, an entry with a number for its `step` is an update, and any other has `[]`."""

    def __init__(self, output_dir: str, dllog_path: str | None) -> None:
        self._path = Path(dllog_path or os.path.join(output_dir, LOG_NAME))
        self._started = time.time()
        name = f"events.out.tfevents.{self._started:.0f}.{socket.gethostname()}.{os.getpid()}"
        self._events = Path(output_dir, name)
        self._drop_cut_line()
        for metric, metadata in _METADATA.items():
            self._line(type="METADATA", metric=metric, metadata=metadata)
        self._event(file_version="brain.Event:2")

    def start(self, step: int, settings: Mapping[str, Any]) -> None:
        self.summary({"log_format_version": FORMAT_VERSION, "first_step": step + 1, **settings})
        # Tells TensorBoard to forget what an interrupted run wrote beyond its checkpoint.
        self._event(step=step + 1, session_log=tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START))

    def update(self, step: int, data: Mapping[str, Any]) -> None:
        self._line(type="LOG", step=step, data=data)
        self._scalars(step, data)

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self.summary({"global_step": step, **metrics})
        self._scalars(step, {f"eval/{name}": value for name, value in metrics.items()})

    def summary(self, data: Mapping[str, Any]) -> None:
        self._line(type="LOG", step=[], data=data)

    def _line(self, **entry: Any) -> None:
        now = datetime.datetime.now(datetime.UTC)
        elapsed = f"{now.timestamp() - self._started:.6f}"
        stamped = {"timestamp": str(now.timestamp()), "datetime": str(now), "elapsedtime": elapsed, **entry}
        _append(self._path, f"DLLL {json.dumps(stamped)}\n".encode())

    def _scalars(self, step: int, data: Mapping[str, Any]) -> None:
        values = [{"tag": name, "simple_value": float(value)} for name, value in data.items()]
        self._event(step=step, summary=tf.compat.v1.Summary(value=values))

    def _event(self, **fields: Any) -> None:
        _append(
            self._events,
            tfrecord.frame(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString()),
        )

    def _drop_cut_line(self) -> None:
        """A full disk or a kill can leave half a line, which would break every reader of the file."""
        if self._path.is_file() and os.access(self._path, os.W_OK):
            with self._path.open("rb+") as file:
                start = file.seek(max(0, self._path.stat().st_size - (1 << 16)))
                whole, newline, rest = file.read().rpartition(b"\n")
                if rest and rest[:5] == b"DLLL "[: len(rest)]:
                    file.truncate(start + len(whole + newline))
