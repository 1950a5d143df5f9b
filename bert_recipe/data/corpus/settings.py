"""What to read, and what to make of it."""

from typing import Any, Literal

from bert_recipe.errors import UserError
from bert_recipe.settings import Settings, encoding_setting, path, paths, setting

MAX_DOCUMENT_CHARACTERS = 20_000_000  # A document is held in memory. War and Peace has about 3 million.
_SPECIAL_TOKENS_PER_RECORD = 3  # [CLS] A [SEP] B [SEP]

Layout = Literal["auto", "sentences", "paragraphs", "wrapped", "wikiextractor", "jsonl", "parquet"]


def _lower_case_setting() -> Any:
    return setting("Lower the text and strip its accents. Turn off for a cased vocabulary.", default=True)


class Corpus(Settings):
    """Text."""

    input_file: tuple[str, ...] = setting(
        "Files, folders or patterns, separated by commas. They may be compressed.",
        parse=paths,
        alias="text",
        kw_only=False,
    )
    layout: Layout = setting("How the text is laid out. auto judges each file by its start.", default="auto")
    document_end: Literal["auto", "blank_line", "line", "file"] = setting(
        "What ends a document in plain text.", default="auto"
    )
    text_key: str = setting("The key in JSON Lines, or the column in Parquet, with the text.", default="text")
    encoding: str = encoding_setting()
    language: str = setting("The language code whose rules split paragraphs into sentences.", default="en")

    def __str__(self) -> str:
        return ", ".join(self.input_file)


class RecordSettings(Settings):
    """Records."""

    max_seq_length: int = setting("Tokens in a record, padding included.", default=128)
    max_predictions_per_seq: int = setting("The most targets in a record.", default=20, minimum=1)
    do_lower_case: bool = _lower_case_setting()
    masked_lm_prob: float = setting("The share of tokens to predict.", default=0.15, minimum=0, maximum=1)
    do_whole_word_mask: bool = setting("Predict all pieces of a word, or none.", default=False)
    short_seq_prob: float = setting("The share of documents cut shorter.", default=0.1, minimum=0, maximum=1)
    dupe_factor: int = setting(
        "How often the text is paired and masked anew. 1 is enough for training with --dynamic_masking.",
        default=10,
        minimum=1,
    )
    random_seed: int = setting("The same seed gives the same bytes.", default=12345, minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_pair_length < 2:
            raise UserError(
                f"--max_seq_length={self.max_seq_length} leaves no room for text. Use at least 5."
            )

    @property
    def max_pair_length(self) -> int:
        """How many tokens the two segments may have together."""
        return self.max_seq_length - _SPECIAL_TOKENS_PER_RECORD


class RecordsConfig(Settings):
    """Turns text into shuffled, masked pre-training records."""

    vocab_file: str = setting("A vocab.txt, a model's folder, or a model's name on the Hub.", parse=path)
    output_dir: str | None = setting(
        "Gets train/, eval/, the vocabulary and a manifest.", default=None, parse=path
    )
    output_file: tuple[str, ...] = setting(
        "In place of --output_dir: files to fill.", default=(), parse=paths
    )
    eval_fraction: float | None = setting(
        "The share of documents for eval/, which gets at least two. Default: 0.01; 0 below 20 documents.",
        default=None,
    )
    num_workers: int | None = setting(
        "Processes to use. Default: one for each core.", default=None, minimum=1
    )
    corpus: Corpus
    records: RecordSettings = RecordSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.output_dir) == bool(self.output_file):
            raise UserError("Give either --output_dir or --output_file. See --help.")
        if self.output_file and self.eval_fraction:
            raise UserError(
                "--eval_fraction needs --output_dir: --output_file has no place for held-out records."
            )


class VocabConfig(Settings):
    """Trains a WordPiece vocabulary on the same text that create-pretraining-data reads."""

    output_file: str = setting("Where to write it, a piece a line.", parse=path)
    vocab_size: int = setting("The most pieces to make, special tokens included.", default=30522, minimum=1)
    min_frequency: int = setting("How often a piece of several characters must occur.", default=2, minimum=1)
    do_lower_case: bool = _lower_case_setting()
    corpus: Corpus
