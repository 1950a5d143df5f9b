"""Finds the files of a corpus, in an order that does not depend on the file system."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bert_recipe import files
from bert_recipe.errors import UserError

logger = logging.getLogger(__name__)

_COMPANION_NAME = re.compile(r"(readme|licen[cs]e)(\.\w+)?|desktop\.ini", re.IGNORECASE)


class Source(NamedTuple):
    path: str
    size: int
    is_named: bool  # By the user, rather than found in a folder or by a pattern.


def find_sources(inputs: Iterable[str], exclude: Iterable[str | os.PathLike[str]] = ()) -> list[Source]:
    """Lists each file once. Folders and patterns leave out `exclude`, so a rerun skips its own output."""
    excluded = {os.path.realpath(path) for path in exclude}
    found: dict[str, Source] = {}
    for text in inputs:
        if files.is_remote(text):
            raise UserError(f"Cannot read {text}: text is read from local files. Copy or mount it first.")
        is_named = os.path.exists(text) and not os.path.isdir(text)
        matches = [text] if os.path.exists(text) else sorted(glob.glob(text, recursive=True))
        try:
            paths = matches if is_named else list(_walk(matches, set(excluded)))
            for path in paths:
                found.setdefault(os.path.realpath(path), Source(path, os.path.getsize(path), is_named))
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if not paths:
            raise UserError(
                f"No text files found at {text}. Give --input_file a file, a folder or a pattern."
            )
    return list(found.values())


def _walk(paths: Iterable[str], seen: set[str]) -> Iterator[str]:
    for path in paths:
        if (real_path := os.path.realpath(path)) in seen:  # Also stops a loop of links.
            continue
        seen.add(real_path)
        if os.path.isdir(path):
            names = sorted(name for name in os.listdir(path) if not name.startswith("."))
            yield from _walk((os.path.join(path, name) for name in names), seen)
        elif _COMPANION_NAME.fullmatch(os.path.basename(path)):
            logger.info("Passing over %s. Name it in --input_file if it is part of the corpus.", path)
        else:
            yield path
