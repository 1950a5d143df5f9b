"""What to read, and what records to make of it."""

import dataclasses

from bert_recipe.errors import UserError

LAYOUTS = ("auto", "sentences", "paragraphs", "wrapped", "wikiextractor", "jsonl", "parquet")
DOCUMENT_ENDS = ("auto", "blank_line", "line", "file")
MAX_DOCUMENT_CHARACTERS = 20_000_000  # A document is held in memory. War and Peace has about 3 million.
_SPECIAL_TOKENS_PER_RECORD = 3  # [CLS] A [SEP] B [SEP]


@dataclasses.dataclass(frozen=True)
class Corpus:
    inputs: tuple[str, ...]  # Files, folders and patterns.
    layout: str = "auto"
    document_end: str = "auto"
    text_key: str = "text"
    encoding: str = "utf-8"
    language: str = "en"

    def __str__(self) -> str:
        return ", ".join(self.inputs)


@dataclasses.dataclass(frozen=True)
class RecordSettings:
    max_seq_length: int = 128
    max_predictions_per_seq: int = 20
    do_lower_case: bool = True
    masked_lm_prob: float = 0.15
    do_whole_word_mask: bool = False
    short_seq_prob: float = 0.1
    dupe_factor: int = 10
    random_seed: int = 12345

    def __post_init__(self) -> None:
        if self.max_pair_length < 2:
            raise UserError(
                f"--max_seq_length={self.max_seq_length} leaves no room for text. Use at least 5."
            )

    @property
    def max_pair_length(self) -> int:
        """How many tokens the two segments may have together."""
        return self.max_seq_length - _SPECIAL_TOKENS_PER_RECORD
