"""Turns pairs into finished records, for any stretch of a split's shuffled order."""

import zlib
from typing import NamedTuple

import numpy as np

from bert_recipe.data import tfrecord
from bert_recipe.data.corpus.permutation import permute
from bert_recipe.data.corpus.serialization import serialize_examples
from bert_recipe.data.corpus.settings import RecordSettings
from bert_recipe.data.corpus.store import Split
from bert_recipe.data.masking import Masker
from bert_recipe.data.vocabulary import CLS, SEP, Vocabulary


class AssemblyTask(NamedTuple):
    split: Split
    records: range


class Assembler:
    def __init__(self, vocabulary: Vocabulary, settings: RecordSettings) -> None:
        self._settings = settings
        self._cls_id, self._sep_id = vocabulary.pieces.index(CLS), vocabulary.pieces.index(SEP)
        self._masker = Masker(
            vocabulary.pieces,
            settings.masked_lm_prob,
            settings.max_predictions_per_seq,
            settings.do_whole_word_mask,
        )

    def assemble(self, task: AssemblyTask) -> bytes:
        """The records as they stand in a file."""
        split, records = task
        seed = self._settings.random_seed
        chosen = permute(
            np.arange(records.start, records.stop), len(split.pairs), f"order {seed} {split.name}"
        )
        rng = np.random.default_rng([seed, zlib.crc32(split.name.encode()), records.start])
        features = self._features(split, split.pairs.take(chosen), rng)
        return b"".join(map(tfrecord.frame, serialize_examples(features)))

    def _features(self, split: Split, pairs: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        b_starts = pairs["a_length"] + 2
        lengths = b_starts + pairs["b_length"] + 1
        columns = np.arange(self._settings.max_seq_length)
        input_mask = columns < lengths[:, None]  # [batch, max_seq_length]
        token_ids = np.zeros(input_mask.shape, np.int32)
        token_ids[input_mask] = self._read_tokens(split, pairs)
        masked_ids, is_target = self._masker.mask_batch(token_ids, lengths, rng)

        # [batch, max_predictions_per_seq]
        is_prediction = np.arange(self._settings.max_predictions_per_seq) < is_target.sum(
            axis=1, keepdims=True
        )
        positions, labels = np.zeros((2, *is_prediction.shape), np.int32)
        positions[is_prediction] = is_target.nonzero()[1]
        labels[is_prediction] = token_ids[is_target]
        return {
            "input_ids": masked_ids,
            "input_mask": input_mask.astype(np.uint8),
            "segment_ids": (input_mask & (columns >= b_starts[:, None])).astype(np.uint8),
            "masked_lm_positions": positions,
            "masked_lm_ids": labels,
            "masked_lm_weights": is_prediction.astype(np.float32),
            "next_sentence_labels": pairs["is_random"][:, None].astype(np.uint8),
        }

    def _read_tokens(self, split: Split, pairs: np.ndarray) -> np.ndarray:
        """The examples end to end, unpadded."""
        dtype, read = split.tokens.dtype, split.tokens.read_bytes
        cls, sep = (np.array(token, dtype).tobytes() for token in (self._cls_id, self._sep_id))
        parts: list[bytes] = []
        for a_start, a_length, b_start, b_length, _ in pairs.tolist():
            parts += cls, read(a_start, a_start + a_length), sep, read(b_start, b_start + b_length), sep
        return np.frombuffer(b"".join(parts), dtype)
