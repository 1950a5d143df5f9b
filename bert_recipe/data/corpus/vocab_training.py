"""Trains a WordPiece vocabulary. The same text and settings always give the same file."""

import collections
import logging
import os
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from bert_recipe import files
from bert_recipe.data.corpus.documents import Document, find_sources, in_batches, no_text, read_documents
from bert_recipe.data.corpus.layouts import passages
from bert_recipe.data.corpus.settings import Corpus
from bert_recipe.data.progress import show_progress
from bert_recipe.data.tokenization import MAX_WORD_CHARACTERS, BasicTokenizer
from bert_recipe.data.vocabulary import CONTINUATION, SPECIAL_TOKENS, UNK, Vocabulary
from bert_recipe.errors import UserError

logger = logging.getLogger(__name__)

_MAX_DISTINCT_WORDS = 2_000_000  # Beyond this the rarer half is forgotten, which bounds the memory.
_CHARACTERS_PER_BATCH = 1 << 23
_REPEATS_PER_STRING = 1000
_ALPHABET_COVERAGE = 0.9999  # Of the text's characters, when there is no room for all.


def build_vocab(
    corpus: Corpus,
    output_file: str | os.PathLike[str],
    vocab_size: int = 30522,
    do_lower_case: bool = True,
    min_frequency: int = 2,
) -> Vocabulary:
    """Trains at most `vocab_size` pieces, and writes them to `output_file` in one step."""
    path = os.fspath(output_file)
    _check_replaceable(path)
    documents = read_documents(corpus, find_sources(corpus.input_file, [path]), "Counting words")
    words = _count_words(documents, BasicTokenizer(do_lower_case))
    if not words:
        raise no_text(corpus)
    vocabulary = Vocabulary(_train(words, vocab_size, min_frequency), path)
    if len(vocabulary) < vocab_size:
        logger.warning(
            f"The text has enough repeated words for only {len(vocabulary):,} of {vocab_size:,} pieces."
        )
    vocabulary.save(path)
    logger.info(f"Wrote {len(vocabulary):,} pieces to {path}, from {words.total():,} words.")
    return vocabulary


def _check_replaceable(path: str) -> None:
    if files.is_remote(path) or os.path.isdir(path):
        raise UserError(f"--output_file={path} must name a local file, such as vocab.txt.")
    head = files.read_bytes(path, 1 << 16) if os.path.exists(path) else b""
    if head and UNK not in head.decode(files.encoding_of(head), "replace").lstrip("\ufeff").splitlines():
        raise UserError(f"{path} exists and is not a vocabulary. Choose another --output_file.")


def _count_words(documents: Iterable[Document], tokenizer: BasicTokenizer) -> collections.Counter[str]:
    words: collections.Counter[str] = collections.Counter()
    # A word that repeats within a batch is cleaned only once.
    for batch in in_batches(documents, _CHARACTERS_PER_BATCH):
        parts = (part for document in batch for part in passages(" ".join(document.lines)))
        for raw_word, count in collections.Counter(raw for part in parts for raw in part.split(" ")).items():
            for word in tokenizer.tokenize(raw_word):
                if len(word) <= MAX_WORD_CHARACTERS:
                    words[word] += count
        if len(words) > _MAX_DISTINCT_WORDS:
            words = collections.Counter(dict(words.most_common(_MAX_DISTINCT_WORDS // 2)))
    return words


def _train(words: collections.Counter[str], vocab_size: int, min_frequency: int) -> tuple[str, ...]:
    alphabet = _choose_alphabet(words, vocab_size - len(SPECIAL_TOKENS))
    spellable = {word: count for word, count in words.items() if alphabet.issuperset(_spell(word))}
    # The trainer breaks ties by id, and numbers the alphabet in the order of a randomly seeded hash table.
    # Tokens declared as special are numbered as given.
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        special_tokens=[*SPECIAL_TOKENS, *sorted(alphabet, key=lambda piece: (len(piece), piece))],
        continuing_subword_prefix=CONTINUATION,
        show_progress=False,
    )
    tokenizer = Tokenizer(models.WordPiece(unk_token=UNK))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    with show_progress("Training pieces", sum(spellable.values())) as advance:

        def text() -> Iterator[str]:  # The trainer takes no counts, only text.
            for word, count in spellable.items():
                for done in range(0, count, _REPEATS_PER_STRING):
                    yield f"{word} " * min(_REPEATS_PER_STRING, count - done)
                advance(count)

        tokenizer.train_from_iterator(text(), trainer)
    ids = tokenizer.get_vocab()
    return tuple(sorted(ids, key=ids.__getitem__))


def _spell(word: str) -> list[str]:
    """The one-character pieces that a word needs. The trainer also keeps the bare form of each."""
    return [*word, *(CONTINUATION + character for character in word[1:])]


def _choose_alphabet(words: collections.Counter[str], room: int) -> set[str]:
    """The commonest one-character pieces. The rarest give way if they would take over half of the room."""
    counts: collections.Counter[str] = collections.Counter()
    for word, count in words.items():
        for piece in _spell(word):
            counts[piece] += count
    alphabet: set[str] = set()
    uncovered = total = counts.total()
    for piece, count in sorted(counts.items(), key=lambda item: (-item[1], len(item[0]), item[0])):
        if len(alphabet) >= room // 2 and uncovered <= (1 - _ALPHABET_COVERAGE) * total:
            break
        alphabet.add(piece)
        uncovered -= count
    if len(alphabet) > room:
        raise UserError(
            f"--vocab_size={room + len(SPECIAL_TOKENS)} is too small: the characters of this text alone need "
            f"{len(alphabet) + len(SPECIAL_TOKENS)} pieces. Raise it."
        )
    return alphabet
