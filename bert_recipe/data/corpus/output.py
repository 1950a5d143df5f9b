"""Where records go. Shards get their real names only once all of them are whole."""

import contextlib
import dataclasses
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from bert_recipe import files
from bert_recipe.data import tfrecord
from bert_recipe.data.corpus.settings import RecordSettings
from bert_recipe.data.manifest import MANIFEST_NAME, SPLIT_NAMES, Manifest, Summaries, read_manifest
from bert_recipe.data.vocabulary import VOCAB_NAME, Vocabulary, load_vocab
from bert_recipe.errors import UserError

_POSITIONS_PER_SHARD = 1 << 24  # About 100 MB.
_SHARD_NAME = re.compile(r"(train|eval)-\d{5,}-of-\d{5,}\.tfrecord")


class RecordFiles:
    """Files named by the user, as Google's code writes them: no held-out split and no manifest."""

    eval_fraction: float | None = 0.0

    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        self.paths = [_local_path(path) for path in paths]
        if len({path.resolve() for path in self.paths}) < len(self.paths):
            raise UserError(f"--output_file names a file twice: {self}. Give each shard its own name.")
        if folder := next(filter(Path.is_dir, self.paths), None):
            raise UserError(f"--output_file names the folder {folder}. Name a file, or use --output_dir.")
        self._scratch = self.paths[0].with_name(f".{self.paths[0].name}.scratch")
        # Beside their targets, which may be on different disks.
        self._partials = [path.with_name(f".{path.name}.partial") for path in self.paths]

    def __str__(self) -> str:
        return ",".join(map(str, self.paths))

    @contextlib.contextmanager
    def open(self, vocabulary: Vocabulary) -> Iterator[Path]:
        """Checks that nothing of value would be replaced, and gives a scratch folder."""
        for path in self.paths:
            if path.exists() and not _holds_records(path):
                raise UserError(f"{path} exists and does not hold records. Choose another --output_file.")
            path.parent.mkdir(parents=True, exist_ok=True)
        with _scratch_folder(self._scratch):
            try:
                yield self._scratch
            finally:
                for partial in self._partials:
                    partial.unlink(missing_ok=True)

    def partial_shards(self, split: str, positions: int) -> list[Path]:
        return self._partials

    def publish(self, vocabulary: Vocabulary, settings: RecordSettings, splits: Summaries) -> None:
        for partial, path in zip(self._partials, self.paths, strict=True):
            partial.replace(path)
        for folder in {path.parent for path in self.paths}:
            files.sync(folder)


class RecordFolder:
    """`train/`, `eval/`, the vocabulary and the manifest. `eval_fraction=None` picks a default."""

    def __init__(self, folder: str | os.PathLike[str], eval_fraction: float | None = None) -> None:
        if eval_fraction is not None and not 0 <= eval_fraction < 1:
            raise UserError(f"--eval_fraction={eval_fraction:g} must be at least 0 and below 1.")
        self.eval_fraction = eval_fraction
        self._folder = _local_path(folder)
        self._scratch = self._folder / ".scratch-records"
        self.paths = [self._folder / name for name in (*SPLIT_NAMES, VOCAB_NAME, MANIFEST_NAME)]

    def __str__(self) -> str:
        return str(self._folder)

    @contextlib.contextmanager
    def open(self, vocabulary: Vocabulary) -> Iterator[Path]:
        """Checks that nothing of value would be replaced, and gives a scratch folder."""
        if foreign := next(self._foreign_files(vocabulary), None):
            raise UserError(
                f"{foreign} is in the way, and this command did not write it. Move it, "
                "or choose another --output_dir."
            )
        with _scratch_folder(self._scratch):
            yield self._scratch

    def partial_shards(self, split: str, positions: int) -> list[Path]:
        """The files to write. `positions` is the number of records times their length."""
        count = -(-positions // _POSITIONS_PER_SHARD)
        (folder := self._scratch / split).mkdir()
        return [folder / f"{split}-{number:05}-of-{count:05}.tfrecord.partial" for number in range(count)]

    def publish(self, vocabulary: Vocabulary, settings: RecordSettings, splits: Summaries) -> None:
        """The old manifest is removed first and the new one written last, so neither is ever wrong."""
        for split, summary in splits.items():
            for name in summary.shards:
                (self._scratch / split / f"{name}.partial").rename(self._scratch / split / name)
            files.sync(self._scratch / split)
        (self._folder / MANIFEST_NAME).unlink(missing_ok=True)
        for split in SPLIT_NAMES:
            if (self._folder / split).exists():
                (self._folder / split).rename(self._scratch / f"earlier_{split}")
        vocabulary.save(self._folder / VOCAB_NAME)
        for split in splits:
            (self._scratch / split).rename(self._folder / split)
        Manifest(
            str(self._folder), vocab_size=len(vocabulary), splits=splits, **dataclasses.asdict(settings)
        ).save()

    def _foreign_files(self, vocabulary: Vocabulary) -> Iterator[Path]:
        if self._folder.is_file():
            yield self._folder
        for folder in (self._folder / split for split in SPLIT_NAMES):
            if folder.is_symlink() or folder.is_file():
                yield folder
            elif folder.exists():
                names = (name for name in sorted(os.listdir(folder)) if name != ".DS_Store")
                yield from (folder / name for name in names if not _SHARD_NAME.fullmatch(name))
        if read_manifest(self._folder) is None:
            manifest, vocab_file = self._folder / MANIFEST_NAME, self._folder / VOCAB_NAME
            if manifest.exists():
                yield manifest
            if vocab_file.exists() and load_vocab(vocab_file).pieces != vocabulary.pieces:
                yield vocab_file


def _local_path(path: str | os.PathLike[str]) -> Path:
    if files.is_remote(path):
        raise UserError(
            f"Cannot write {path}: records are written to a local disk. Copy them over afterwards."
        )
    return Path(path)


def _holds_records(path: Path) -> bool:
    return path.is_file() and (
        not (head := files.read_bytes(path, tfrecord.HEADER.size)) or tfrecord.is_header(head)
    )


@contextlib.contextmanager
def _scratch_folder(folder: Path) -> Iterator[None]:
    """Claims `folder` for this job alone, clears what a killed job left in it, and removes it at the end."""
    busy = f"Another job is writing the same records in {folder.parent}. Wait for it."
    with files.locked(folder / "lock", busy):
        try:
            for leftover in folder.iterdir():
                if leftover.is_dir():
                    shutil.rmtree(leftover)
                elif leftover.name != "lock":
                    leftover.unlink()
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
