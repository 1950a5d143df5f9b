"""A run's folder of checkpoints: locked, written atomically in the background, and pruned."""

import concurrent.futures
import fcntl
import glob
import logging
import os
import re
import shutil
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import tensorflow as tf

from bert_recipe import files
from bert_recipe.distributed import watchdog
from bert_recipe.errors import UserError
from bert_recipe.model import bundle

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class CheckpointFolder:
    """Used by rank 0 alone. A checkpoint exists from the moment its `.index` file does."""

    def __init__(self, folder: str, keep: int) -> None:
        self._folder = Path(folder)
        self._staging = self._folder / ".staging"
        self._keep = keep
        self._lock: IO[str] | None = None
        self._damaged: list[int] = []
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._pending: concurrent.futures.Future[None] | None = None

    def prefix(self, step: int) -> str:
        return bundle.prefix_for(str(self._folder), step)

    def lock(self) -> None:
        """Holds the folder until `close`. If this process is killed, the kernel releases it."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock = open(self._folder / ".lock", "a+")  # noqa: SIM115
        except OSError as error:
            raise UserError(f"Cannot write to --output_dir={self._folder}: {error.strerror}.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = (self._folder / ".lock").read_text(errors="replace") or "another process"
            raise UserError(
                f"Another job ({holder}) is using --output_dir={self._folder}. Stop it, "
                "or choose another folder."
            ) from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s). Run only one job on it.", self._folder, error.strerror)
        try:
            self._lock.truncate(0)
            os.write(self._lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        except OSError as error:
            raise UserError(f"Cannot write to --output_dir={self._folder}: {error.strerror}.") from None

    def close(self) -> None:
        """Lets a save in progress finish, then releases the folder."""
        self._writer.shutdown()
        if self._lock:
            self._lock.close()

    def load_newest(self, load: Callable[[bundle.Bundle], Result]) -> Result | None:
        """Calls `load` on the newest checkpoint that can be read whole. None if the folder has none."""
        faults = []
        for step in sorted({*bundle.saved_steps(str(self._folder)), *self._listed_steps()}, reverse=True):
            try:
                result = load(bundle.Bundle(self.prefix(step)))
            except bundle.DamagedCheckpoint as error:
                faults.append(str(error))
                self._damaged.append(step)
                continue
            for fault in faults:
                logger.warning("%s Using %s instead.", fault, self.prefix(step))
            return result
        if faults:
            raise UserError(
                f"No checkpoint in {self._folder} loads, and nothing has been deleted. {' '.join(faults)} "
                "Restore one, or choose another --output_dir to start afresh."
            )
        return None

    def set_aside_damaged(self) -> None:
        """Renames what `load_newest` could not read, so that it never counts as one of the kept."""
        for step in self._damaged:
            for path in self._files(step):
                path.replace(path.with_name(f"damaged-{path.name}"))
        if self._damaged:
            self._write_state(bundle.saved_steps(str(self._folder)))

    def save(self, step: int, snapshot: Callable[[], Mapping[str, Any]]) -> None:
        """Returns once `snapshot` has been taken. At most one snapshot is held at a time."""
        self.wait()
        self._pending = self._writer.submit(self._write, step, snapshot())

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting for one that is in progress."""
        if self._pending and self._pending.done():
            self.wait()

    def _write(self, step: int, tensors: Mapping[str, Any]) -> None:
        try:
            shutil.rmtree(self._staging, ignore_errors=True)
            self._staging.mkdir()
            bundle.write_bundle(bundle.prefix_for(str(self._staging), step), tensors)
            for path in sorted(self._staging.iterdir(), key=lambda path: path.suffix == ".index"):
                files.sync(path)
                path.replace(self._folder / path.name)
                files.sync(self._folder)
                watchdog.beat()
            self._prune()
        except (OSError, tf.errors.OpError) as error:
            cause = error.strerror if isinstance(error, OSError) else error.message.rpartition("; ")[2]
            raise UserError(
                f"Cannot write the checkpoint {self.prefix(step)}: {(cause or '').partition(' [Op')[0]}. "
                "Earlier checkpoints are whole. Make room or mend the disk, and rerun to resume."
            ) from None
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _prune(self) -> None:
        steps = bundle.saved_steps(str(self._folder))
        kept = steps[-self._keep :] if self._keep else steps
        self._write_state(kept)
        for step in set(steps) - set(kept):
            # The index goes last, so that a prune cut short is finished by the next one.
            for path in sorted(self._files(step), key=lambda path: path.suffix == ".index"):
                path.unlink()

    def _files(self, step: int) -> list[Path]:
        return [Path(path) for path in glob.glob(f"{glob.escape(self.prefix(step))}.*")]

    def _write_state(self, steps: list[int]) -> None:
        """The file that `tf.train.latest_checkpoint` reads. Relative paths let the folder move."""
        lines = [f'model_checkpoint_path: "model.ckpt-{steps[-1]}"']
        lines += [f'all_model_checkpoint_paths: "model.ckpt-{step}"' for step in steps]
        files.write_atomically(self._folder / "checkpoint", "\n".join(lines) + "\n")

    def _listed_steps(self) -> list[int]:
        """Checkpoints that were whole once. One that has lost its index is damaged, not absent."""
        state = self._folder / "checkpoint"
        listed = re.findall(rb'model\.ckpt-(\d+)"', files.read_bytes(state)) if state.is_file() else []
        return [step for step in map(int, listed) if self._files(step)]
