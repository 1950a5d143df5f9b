"""Word pieces between BERT's `[CLS]` and `[SEP]`s."""

from collections.abc import Sequence

import numpy as np

from bert_recipe.data.tokenization import FullTokenizer
from bert_recipe.data.vocabulary import CLS, SEP
from bert_recipe.errors import UserError


class Framer:
    def __init__(self, tokenizer: FullTokenizer, max_length: int) -> None:
        tokenizer.vocabulary.require(CLS, SEP)
        self.tokenizer = tokenizer
        self.max_length = max_length
        self._cls, self._sep = tokenizer.convert_tokens_to_ids([CLS, SEP])

    def room(self, segments: int) -> int:
        """How many pieces fit into a sequence of so many segments."""
        room = self.max_length - 1 - segments
        if room < segments:
            raise UserError(f"--max_seq_length={self.max_length} leaves no room for text. Raise it.")
        return room

    def frame(
        self, first: Sequence[int], second: Sequence[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The token ids and the segment ids."""
        ids = [self._cls, *first, self._sep, *(() if second is None else (*second, self._sep))]
        segment_ids = np.zeros(len(ids), np.int8)
        segment_ids[len(first) + 2 :] = 1
        return np.array(ids, np.int32), segment_ids


def truncate(segments: Sequence[list[int]], room: int) -> list[list[int]]:
    """Cuts the end off whichever of a pair is longer. In a tie it is the second, as in Google's code."""
    if len(segments) == 1:
        return [segments[0][:room]]
    first, second = segments
    first = first[: max(room - len(second), (room + 1) // 2)]
    return [first, second[: room - len(first)]]
