"""Documents to token ids, sentence by sentence."""

import array
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bert_recipe.data.corpus.documents import Document
from bert_recipe.data.corpus.layouts import passages, split_sentences
from bert_recipe.data.tokenization import FullTokenizer
from bert_recipe.data.vocabulary import CONTINUATION, Vocabulary

_MAX_CACHED_WORDS = 250_000
_MAX_CACHED_WORD_CHARACTERS = 40
_RUNS = re.compile(r"[A-Za-z0-9]+|.")


class EncodedDocuments(NamedTuple):
    tokens: np.ndarray
    tokens_per_sentence: list[int]
    sentences_per_document: list[int]


def token_dtype(vocabulary: Vocabulary) -> np.dtype:
    return np.min_scalar_type(len(vocabulary))


class _WordCache(dict[str, bytes]):
    """No token spans a space, so each distinct word goes through the tokenizer once. Most text is repeats."""

    def __init__(self, tokenizer: FullTokenizer) -> None:
        self._tokenizer = tokenizer
        self._type_code = token_dtype(tokenizer.vocabulary).char

    def __missing__(self, word: str) -> bytes:
        if word.isascii() and word.isprintable() and len(runs := _RUNS.findall(word)) > 1:
            # Nor does a token span ASCII punctuation, and most new words are known ones with some attached.
            ids = b"".join(map(self.__getitem__, runs))
        else:
            ids = array.array(self._type_code, self._tokenizer.ids(word)).tobytes()
        if len(word) <= _MAX_CACHED_WORD_CHARACTERS:
            if len(self) >= _MAX_CACHED_WORDS:
                self.clear()
            self[word] = ids
        return ids


class DocumentEncoder:
    def __init__(self, tokenizer: FullTokenizer, language: str, max_sentence_length: int) -> None:
        self._pieces = tokenizer.vocabulary.pieces
        self._dtype = token_dtype(tokenizer.vocabulary)
        self._words = _WordCache(tokenizer)
        self._language = language
        self._max_sentence_length = max_sentence_length

    def encode(self, documents: Iterable[Document]) -> EncodedDocuments:
        """Leaves out sentences and documents that have no tokens."""
        tokens = bytearray()
        tokens_per_sentence: list[int] = []
        sentences_per_document = []
        for document in documents:
            sentences_before = len(tokens_per_sentence)
            for sentence in self._sentences(document):
                # Not split(): it also cuts at control characters, which BERT deletes.
                ids = b"".join(map(self._words.__getitem__, sentence.split(" ")))
                tokens += ids
                tokens_per_sentence += self._lengths_that_fit(np.frombuffer(ids, self._dtype))
            if count := len(tokens_per_sentence) - sentences_before:
                sentences_per_document.append(count)
        return EncodedDocuments(
            np.frombuffer(tokens, self._dtype), tokens_per_sentence, sentences_per_document
        )

    def _sentences(self, document: Document) -> Iterator[str]:
        for line in document.lines:
            yield from (
                passages(line) if document.lines_are_sentences else split_sentences(line, self._language)
            )

    def _lengths_that_fit(self, ids: np.ndarray) -> list[int]:
        """Cuts a sentence that is too long for a record into parts of half a record, so that none is lost."""
        if len(ids) <= self._max_sentence_length:
            return [len(ids)] if len(ids) else []
        cuts = [0]
        while (limit := cuts[-1] + self._max_sentence_length // 2) < len(ids):
            word_starts = (
                at for at in range(limit, cuts[-1], -1) if not self._pieces[ids[at]].startswith(CONTINUATION)
            )
            cuts.append(next(word_starts, limit))
        return [end - start for start, end in itertools.pairwise([*cuts, len(ids)])]
