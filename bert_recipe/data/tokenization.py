"""BERT's tokenizer, assembled from `tokenizers` so that it gives the ids of Google's code.

The library's ready-made BERT pipeline does not: it reads "[SEP]" in text as the special token, lowers
a final sigma like any other, drops private-use characters, and knows only an old Unicode's punctuation.
"""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from bert_recipe.data.vocabulary import CONTINUATION, UNK, Vocabulary, load_vocab

__all__ = ["BasicTokenizer", "FullTokenizer"]

MAX_WORD_CHARACTERS = 100  # A longer word becomes [UNK].

_INVISIBLE = r"[\p{Cc}\p{Cf}\x{FFFD}&&[^\t\n\r]]"
_CASED = r"[\p{Cased}&&\P{Case_Ignorable}]"
_FINAL_SIGMA = rf"{_CASED}\p{{Case_Ignorable}}*\K\x{{3A3}}(?!\p{{Case_Ignorable}}*{_CASED})"
_STANDS_ALONE = (  # Punctuation, ASCII symbols and Chinese characters.
    r"\p{P}$+<=>^`|~"
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}"
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2CEAF}\x{2F800}-\x{2FA1F}"
)
_WORD = rf"[{_STANDS_ALONE}]|[^\s{_STANDS_ALONE}]+"
_SURROGATE = re.compile("[\ud800-\udfff]")


class Encoding(NamedTuple):
    ids: list[int]
    tokens: list[str]
    offsets: list[tuple[int, int]]  # `text[start:end]` is where each token came from.


def replace_surrogates(text: str) -> str:
    """Replaces lone surrogates, which JSON can hold and UTF-8 cannot, with a character that BERT drops."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


class BasicTokenizer:
    """Cleans text and cuts it into words and punctuation marks."""

    def __init__(self, do_lower_case: bool = True) -> None:
        steps: list[normalizers.Normalizer] = [normalizers.Replace(Regex(_INVISIBLE), "")]
        if do_lower_case:
            steps += [
                normalizers.Replace(Regex(_FINAL_SIGMA), "\N{GREEK SMALL LETTER FINAL SIGMA}"),
                normalizers.Lowercase(),
                normalizers.NFD(),
                normalizers.Replace(Regex(r"\p{Mn}"), ""),
            ]
        self.normalizer = normalizers.Sequence(steps)
        self.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), behavior="removed", invert=True)

    def tokenize(self, text: str) -> list[str]:
        cleaned = self.normalizer.normalize_str(replace_surrogates(text))
        return [word for word, _ in self.pre_tokenizer.pre_tokenize_str(cleaned)]


class FullTokenizer:
    """Text to word pieces. It adds no [CLS] or [SEP], and no text turns into either.

    `vocab_file` is a `Vocabulary` or anything that `load_vocab` takes.
    """

    def __init__(
        self,
        vocab_file: Vocabulary | str | os.PathLike[str],
        do_lower_case: bool = True,
        *,
        check_case: bool = True,
    ) -> None:
        self.vocabulary = vocab_file if isinstance(vocab_file, Vocabulary) else load_vocab(vocab_file)
        self.vocabulary.require(UNK)
        if check_case:
            self.vocabulary.check_case(do_lower_case)
        self.do_lower_case = do_lower_case
        self.inv_vocab = dict(enumerate(self.vocabulary.pieces))
        self.vocab = {piece: index for index, piece in self.inv_vocab.items()}
        self.basic_tokenizer = BasicTokenizer(do_lower_case)
        self._wordpiece = models.WordPiece(
            self.vocab,
            unk_token=UNK,
            max_input_chars_per_word=MAX_WORD_CHARACTERS,
            continuing_subword_prefix=CONTINUATION,
        )
        self._tokenizer = Tokenizer(self._wordpiece)
        self._tokenizer.normalizer = self.basic_tokenizer.normalizer
        self._tokenizer.pre_tokenizer = self.basic_tokenizer.pre_tokenizer

    def tokenize(self, text: str | bytes) -> list[str]:
        return self.encode(text.decode(errors="ignore") if isinstance(text, bytes) else text).tokens

    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int]:
        return [self.vocab[token] for token in tokens]

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self.inv_vocab[index] for index in ids]

    def encode(self, text: str) -> Encoding:
        encoded = self._tokenizer.encode(replace_surrogates(text))
        return Encoding(encoded.ids, encoded.tokens, encoded.offsets)

    def ids(self, text: str) -> list[int]:
        """`encode(text).ids`, but quicker."""
        if text.isascii() and text.isalnum():  # One plain word, with nothing to clean or cut.
            return [
                token.id for token in self._wordpiece.tokenize(text.lower() if self.do_lower_case else text)
            ]
        return self._tokenizer.encode(replace_surrogates(text)).ids
