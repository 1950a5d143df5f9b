"""A file of any size as a stream of numbered lines."""

import codecs
import io
from collections.abc import Iterator

from bert_recipe.data import decoding
from bert_recipe.data.corpus.settings import MAX_DOCUMENT_CHARACTERS
from bert_recipe.errors import UserError

Line = tuple[int, str]  # Its number, from 1, and its text without the space around it.

# A decoder works ahead of the line being read, so its own error could not tell the line. This handler
# leaves a character that no valid text decodes to, and the line is found by that.
_UNDECODABLE = "\udfff"
codecs.register_error("bert_recipe.mark", lambda error: (_UNDECODABLE, error.end))


def read_lines(file: io.BufferedReader, path: str, encoding: str) -> Iterator[Line]:
    number = 0
    try:
        file = decoding.decompress(file)
        head = file.peek(decoding.HEAD_BYTES)[: decoding.HEAD_BYTES]
        encoding = decoding.find_encoding(head, path, encoding)
        with io.TextIOWrapper(file, encoding, errors="bert_recipe.mark", newline=None) as text:
            while line := text.readline(MAX_DOCUMENT_CHARACTERS + 2):
                number += 1
                if len(line) > MAX_DOCUMENT_CHARACTERS + 1:
                    raise document_too_long(f"{path}, line {number}")
                if _UNDECODABLE in line:
                    raise UserError(
                        f"{path}, line {number}: not valid {encoding.removesuffix('-sig')}. "
                        f"{decoding.ENCODING_ADVICE}"
                    )
                # Files joined end to end have byte-order marks inside. DOS ends a file with Ctrl-Z.
                yield number, line.strip().strip("\ufeff\x1a").strip()
    except (*decoding.READ_ERRORS, UnicodeError) as error:
        raise UserError(
            f"Cannot read {path} beyond line {number}: {error}. Get a whole copy of it."
        ) from None


def document_too_long(place: str) -> UserError:
    return UserError(
        f"{place}: this document has over {MAX_DOCUMENT_CHARACTERS:,} characters, which is the limit. "
        "Put a blank line between documents, or pass --document_end=line if each line is one."
    )
