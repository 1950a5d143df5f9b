"""Finds a task's files for training, evaluation and prediction, and reads their lines."""

import codecs
import os
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Literal

from bert_recipe import files
from bert_recipe.errors import UserError

Split = Literal["train", "eval", "predict"]

_STEMS: dict[Split, tuple[str, ...]] = {
    "train": ("train",),
    "eval": ("dev", "devel", "valid", "validation", "val", "eval"),
    "predict": ("test",),
}
_PURPOSES = {"train": "Training", "eval": "Evaluation", "predict": "Prediction"}
_WORKBOOK = "a workbook. Save the sheet as CSV"
_NOT_TEXT = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), _WORKBOOK),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip"), "compressed. Unpack it"),
    ".parquet": "Parquet. Convert it to JSON Lines",
}


def customary_names(*extensions: str) -> dict[Split, list[str]]:
    return {
        split: [f"{stem}.{extension}" for stem in stems for extension in extensions]
        for split, stems in _STEMS.items()
    }


class Splits:
    """A split's file is the one given for it, or else the first of its `names` that `folder` has."""

    def __init__(
        self, folder: str | None, names: Mapping[Split, Sequence[str]], given: Mapping[Split, str | None]
    ) -> None:
        self._folder = folder and os.path.expanduser(folder)
        self._names, self._given = names, given
        if self._folder and not files.is_remote(self._folder) and not os.path.isdir(self._folder):
            raise UserError(f"--data_dir={folder} is not a folder. For a single file, use --train_file.")

    def find(self, split: Split) -> str | None:
        if given := self._given.get(split):
            return os.path.expanduser(given)
        if not self._folder:
            return None
        return next(filter(_exists, (os.path.join(self._folder, name) for name in self._names[split])), None)

    def require(self, split: Split) -> str:
        if path := self.find(split):
            return path
        if not self._folder:
            alternative = " or --data_dir" if self._names else ""
            raise UserError(f"{_PURPOSES[split]} needs data. Pass --{split}_file{alternative}.")
        usual = " or ".join(self._names[split][:3])
        raise UserError(
            f"{_PURPOSES[split]} needs data, and {self._folder} has no {usual}. "
            f"Check --data_dir, or pass --{split}_file."
        )


def _exists(path: str) -> bool:
    if files.is_remote(path):
        import tensorflow as tf

        return tf.io.gfile.exists(path)
    return os.path.exists(path)


def read_lines(path: str, encoding: str = "utf-8", *, compose_accents: bool = True) -> list[str]:
    """Every line, with its tabs: at the edge of a line they stand for empty cells.

    `encoding` applies only to a file that is not Unicode, so that one run may mix both kinds.
    """
    if kind := _NOT_TEXT.get(os.path.splitext(path)[1].lower()):
        raise UserError(f"{path} is {kind}.")
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise UserError(f"--encoding={encoding} is not known. Try cp1252, cp1251 or shift_jis.") from None
    try:
        text = files.read_text(path)
    except UserError as error:
        if encoding == "utf-8" and "not valid" in str(error):
            raise UserError(f"{error} Or name its encoding, such as --encoding=cp1252.") from None
        text = files.read_text(path, encoding)
    if text.count("\0") > len(text) / 5:  # UTF-16 without its byte-order mark can pass for UTF-8.
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if compose_accents:  # macOS stores them apart, and a cased vocabulary knows only the composed letters.
        text = unicodedata.normalize("NFC", text)
    # Files joined end to end have byte-order marks inside. DOS ends a file with Ctrl-Z.
    return [line.lstrip("\ufeff") for line in text.replace("\0", "").rstrip("\x1a").split("\n")]
