"""The original's pre-training records as a `Dataset`, checked against one another and against the model."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bert_recipe.data.dataset import Example
from bert_recipe.data.examples import parse_example
from bert_recipe.data.masking import Masker
from bert_recipe.data.records import RecordSet
from bert_recipe.errors import UserError

TOKEN_FEATURES = ("input_ids", "input_mask", "segment_ids")
PREDICTION_FEATURES = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
_LABEL = "next_sentence_labels"
FEATURES = (*TOKEN_FEATURES, *PREDICTION_FEATURES, _LABEL)


class Limits(NamedTuple):
    """What the model accepts, and what the flags promise."""

    vocab_size: int
    type_vocab_size: int
    max_position_embeddings: int
    max_seq_length: int | None = None
    max_predictions_per_seq: int | None = None


class PretrainingRecords:
    def __init__(self, records: RecordSet, limits: Limits, rank: int = 0, ranks: int = 1) -> None:
        """Checks the first record of each of this rank's files. The rest are checked as they are read."""
        self._records = records
        self._limits = limits
        self._masker: Masker | None = None
        self.fingerprint = records.fingerprint
        first = self._features(0)
        self.max_length, self.max_positions = len(first["input_ids"]), len(first["masked_lm_ids"])
        for flag, given, found in (
            ("max_seq_length", limits.max_seq_length, self.max_length),
            ("max_predictions_per_seq", limits.max_predictions_per_seq, self.max_positions),
        ):
            if given not in (None, found):
                raise self._fault(
                    0, f"it has {flag} {found}, but --{flag}={given}. Drop the flag, or correct it"
                )
        if self.max_length > limits.max_position_embeddings:
            raise self._fault(
                0,
                f"it has {self.max_length} tokens, but the model's max_position_embeddings is "
                f"{limits.max_position_embeddings}. Use shorter records or another config",
            )
        for start in sorted(set(records.starts) - {len(records)})[rank::ranks]:
            self.read(start)

    def mask_dynamically(self, masker: Masker, vocab_size: int, seed: int) -> None:
        """From now on, each example is masked afresh in each epoch."""
        self._masker, self._vocab_size, self._seed = masker, vocab_size, seed

    def __len__(self) -> int:
        return len(self._records)

    def read(self, index: int, epoch: int = 0) -> Example:
        features = self._features(index)
        self._check_sizes(index, features)
        length = np.count_nonzero(features["input_mask"])
        is_target = features["masked_lm_weights"] != 0
        if not length or (features["input_mask"][:length] != 1).any():
            raise self._fault(index, "its input_mask is not ones followed by zeros. Create the records again")
        if (features["masked_lm_weights"][is_target] != 1).any():
            raise self._fault(index, "its masked_lm_weights are not all 0 or 1. Create the records again")
        example = Example(
            token_ids=features["input_ids"][:length],
            segment_ids=features["segment_ids"][:length],
            label=features[_LABEL][0],
            positions=features["masked_lm_positions"][is_target],
            position_labels=features["masked_lm_ids"][is_target],
        )
        self._check_ranges(index, example)
        return self._remask(example, self._masker, index, epoch) if self._masker else example

    def _features(self, index: int) -> Mapping[str, np.ndarray]:
        payload = self._records[index]
        try:
            features = parse_example(payload)
        except ValueError as error:
            raise self._fault(index, f"{error}. Give pre-training records") from None
        for name in FEATURES:
            dtype = np.dtype(np.float32 if name == "masked_lm_weights" else np.int64)
            if name not in features or features[name].dtype != dtype:
                raise self._fault(index, f"it has no {dtype} feature {name}. Give pre-training records")
        return features

    def _check_sizes(self, index: int, features: Mapping[str, np.ndarray]) -> None:
        for names, size in (
            (TOKEN_FEATURES, self.max_length),
            (PREDICTION_FEATURES, self.max_positions),
            ((_LABEL,), 1),
        ):
            for name in names:
                if len(features[name]) != size:
                    raise self._fault(
                        index,
                        f"it has {len(features[name])} {name}, but {self._records.describe(0)} sets the "
                        f"size at {size}. Keep records of different lengths apart",
                    )

    def _check_ranges(self, index: int, example: Example) -> None:
        words, segments = self._limits.vocab_size, self._limits.type_vocab_size
        for name, values, bound, source in (
            ("input_ids", example.token_ids, words, "the model's vocab_size"),
            ("masked_lm_ids", example.position_labels, words, "the model's vocab_size"),
            ("segment_ids", example.segment_ids, segments, "the model's type_vocab_size"),
            ("masked_lm_positions", example.positions, len(example.token_ids), "its length"),
            (_LABEL, np.array([example.label]), 2, "the number of labels"),
        ):
            # Seen as unsigned, a negative value is too large as well.
            if len(outside := values[values.view(np.uint64) >= bound]):
                advice = "Use the config that matches the records" if "model" in source else "Create it again"
                raise self._fault(index, f"its {name} hold {outside[0]}, but {source} is {bound}. {advice}")

    def _remask(self, example: Example, masker: Masker, index: int, epoch: int) -> Example:
        text = example.token_ids.copy()
        text[example.positions] = example.position_labels
        if text.max() >= self._vocab_size:
            raise self._fault(
                index, f"it holds id {text.max()}, but the vocabulary has {self._vocab_size} pieces"
            )
        token_ids, positions, labels = masker.mask(text, np.random.default_rng([self._seed, epoch, index]))
        return dataclasses.replace(example, token_ids=token_ids, positions=positions, position_labels=labels)

    def _fault(self, index: int, text: str) -> UserError:
        return UserError(f"{self._records.describe(index)}: {text}.")
