"""The error that the command line reports without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can mend. The message names the file or flag, the values and the remedy."""


class SharedError(UserError):
    """A `UserError` that every rank raises, so that one of them is enough to report it."""


def refuse_later_format(stored: object, version: int, latest: int) -> None:
    if version > latest:
        raise UserError(
            f"{stored} has format version {version}, and this bert-recipe reads up to {latest}. "
            "Upgrade bert-recipe."
        )


def suggestion(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Returns " Did you mean ...?" for the choice nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""
