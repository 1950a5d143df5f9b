"""A run's folder: locked, with checkpoints that are written atomically in the background, and pruned."""

import concurrent.futures
import contextlib
import logging
import os
import re
import shutil
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import tensorflow as tf

from bert_recipe import files
from bert_recipe.errors import UserError
from bert_recipe.model import bundle

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Storage:
    """Used by the chief alone. A checkpoint exists from the moment its `.index` file does."""

    def __init__(self, folder: str, keep: int) -> None:
        self._folder = Path(folder)
        self._staging = self._folder / ".staging"
        self._keep = keep
        self._held = contextlib.ExitStack()
        self._damaged: list[int] = []
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._pending: concurrent.futures.Future[None] | None = None

    def prefix(self, step: int) -> str:
        return bundle.prefix_for(str(self._folder), step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Lets a save in progress finish, then releases the folder."""
        self._writer.shutdown()
        self._held.close()

    def lock(self) -> None:
        lock_file = self._folder / ".lock"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            holder = lock_file.read_text(errors="replace") if lock_file.exists() else ""
            busy = f"Another job ({holder or 'a process'}) is using --output_dir={self._folder}."
            self._held.enter_context(files.locked(lock_file, f"{busy} Stop it, or choose another folder."))
            lock_file.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        except OSError as error:
            raise UserError(f"Cannot write to --output_dir={self._folder}: {error.strerror}.") from None

    def write_files(self, contents: Mapping[str, str]) -> None:
        for name, content in contents.items():
            files.write_atomically(self._folder / name, content)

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

    def save(self, step: int, snapshot: Callable[[], Mapping[str, Any]], *, prune: bool = True) -> str:
        """Returns the prefix once `snapshot` has been taken. At most one snapshot is held at a time."""
        self.wait()
        self._pending = self._writer.submit(self._write, step, snapshot(), prune)
        return self.prefix(step)

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def failure(self) -> str | None:
        """Why the last save failed, if it has. This does not wait for one that is in progress."""
        error = self._pending.exception() if self._pending and self._pending.done() else None
        return str(error) if error else None

    def _write(self, step: int, tensors: Mapping[str, Any], prune: bool) -> None:
        try:
            shutil.rmtree(self._staging, ignore_errors=True)
            self._staging.mkdir()
            bundle.write_bundle(bundle.prefix_for(str(self._staging), step), tensors)
            for path in sorted(self._staging.iterdir(), key=lambda path: path.suffix == ".index"):
                files.sync(path)
                path.replace(self._folder / path.name)
                files.sync(self._folder)
            self._prune(self._keep if prune else 0)
        except (OSError, tf.errors.OpError) as error:
            cause = error.strerror if isinstance(error, OSError) else error.message.rpartition("; ")[2]
            raise UserError(
                f"Cannot write the checkpoint {self.prefix(step)}: {(cause or '').partition(' [Op')[0]}. "
                "Earlier checkpoints are whole. Make room or mend the disk, and rerun to resume."
            ) from None
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _prune(self, keep: int) -> None:
        steps = bundle.saved_steps(str(self._folder))
        kept = steps[-keep:] if keep else steps
        self._write_state(kept)
        for step in set(steps) - set(kept):
            # The index goes last, so that a prune cut short is finished by the next one.
            for path in sorted(self._files(step), key=lambda path: path.suffix == ".index"):
                path.unlink()

    def _files(self, step: int) -> list[Path]:
        return list(self._folder.glob(f"model.ckpt-{step}.*"))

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
