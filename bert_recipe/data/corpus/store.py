"""The tokenized corpus and its splits, in scratch files."""

import dataclasses
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from bert_recipe.data.corpus.disk_array import DiskArray
from bert_recipe.data.corpus.encoder import EncodedDocuments
from bert_recipe.data.corpus.permutation import permute

DOCUMENT = np.dtype([("first_sentence", np.int64), ("sentence_count", np.int64)])
# The two segments of a record, as ranges of the corpus's tokens.
PAIR = np.dtype(
    [
        ("a_start", np.int64),
        ("a_length", np.int32),
        ("b_start", np.int64),
        ("b_length", np.int32),
        ("is_random", bool),
    ]
)


@dataclasses.dataclass(frozen=True)
class Split:
    name: str
    tokens: DiskArray
    sentence_starts: DiskArray
    documents: DiskArray
    pairs: DiskArray


class TokenStore:
    def __init__(self, folder: Path, token_dtype: DTypeLike) -> None:
        self._folder = folder
        self.tokens = DiskArray(folder / "tokens", token_dtype)
        self.documents = DiskArray(folder / "documents", DOCUMENT)
        # Has one entry more than there are sentences, so that sentence n ends where n + 1 starts.
        self._sentence_starts = DiskArray(folder / "sentence_starts", np.int64)
        self._sentence_starts.extend([0])

    @property
    def sentence_count(self) -> int:
        return len(self._sentence_starts) - 1

    def extend(self, encoded: EncodedDocuments) -> None:
        counts = np.array(encoded.sentences_per_document, np.int64)
        documents = np.empty(len(counts), DOCUMENT)
        documents["first_sentence"] = self.sentence_count + counts.cumsum() - counts
        documents["sentence_count"] = counts
        self.documents.extend(documents)
        self._sentence_starts.extend(
            len(self.tokens) + np.cumsum(encoded.tokens_per_sentence, dtype=np.int64)
        )
        self.tokens.extend(encoded.tokens)

    def split(self, eval_documents: int, seed: int) -> list[Split]:
        """Sets aside so many documents at random. Which ones does not depend on the records' settings."""
        train, held_out = self._empty_split("train"), self._empty_split("eval")
        for start, documents in self.documents.chunks():
            ranks = permute(start + np.arange(len(documents)), len(self.documents), f"split {seed}")
            train.documents.extend(documents[ranks >= eval_documents])
            held_out.documents.extend(documents[ranks < eval_documents])
        return [train, held_out] if eval_documents else [train]

    def _empty_split(self, name: str) -> Split:
        documents = DiskArray(self._folder / f"{name}_documents", DOCUMENT)
        pairs = DiskArray(self._folder / f"{name}_pairs", PAIR)
        return Split(name, self.tokens, self._sentence_starts, documents, pairs)
