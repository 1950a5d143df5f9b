"""The lines of a labelled file, which is small enough to be read whole."""

import unicodedata

from bert_recipe.data import decoding
from bert_recipe.errors import UserError

_NOT_TEXT = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "a workbook. Save the sheet as CSV"),
    ".parquet": "Parquet. Convert it to JSON Lines",
}


def read_lines(path: str, encoding: str = "utf-8", *, compose_accents: bool = True) -> list[str]:
    """Every line, with its tabs: at the edge of a line they stand for empty cells."""
    if kind := _NOT_TEXT.get(decoding.extension(path)):
        raise UserError(f"{path} is {kind}.")
    text = decoding.read_text(path, encoding)
    if compose_accents:  # macOS stores them apart, and a cased vocabulary knows only the composed letters.
        text = unicodedata.normalize("NFC", text)
    # Files joined end to end have byte-order marks inside. DOS ends a file with Ctrl-Z.
    return [line.lstrip("\ufeff") for line in text.replace("\0", "").rstrip("\x1a").split("\n")]
