"""Pre-training: predict the masked tokens, and whether the second segment follows the first."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bert_recipe import files
from bert_recipe.data.batch import Batch
from bert_recipe.data.manifest import Manifest, find_manifest
from bert_recipe.data.masking import Masker
from bert_recipe.data.records import Limits, PretrainingRecords, RecordSet
from bert_recipe.data.vocabulary import Vocabulary, load_vocab, tokenizer_files
from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.model import ops
from bert_recipe.model.config import BertConfig
from bert_recipe.model.heads import BertForPretraining
from bert_recipe.model.layers import ModelOptions
from bert_recipe.training.task import Outputs, Predict, Task

_DEFAULT_MASKED_LM_PROB = 0.15


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainingConfig:
    train_sources: Sequence[str]
    eval_sources: Sequence[str]
    max_seq_length: int | None
    max_predictions_per_seq: int | None
    max_eval_examples: int | None
    vocab_file: str | None
    inherited_vocab: Vocabulary | None  # The one that the starting weights go with.
    dynamic_masking: bool
    # For dynamic masking. Unset, they are the manifest's, or else the original's.
    masked_lm_prob: float | None
    do_whole_word_mask: bool | None
    seed: int


class Pretraining(Task):
    name = "pretraining"
    model: BertForPretraining
    train_data: PretrainingRecords | None

    def __init__(self, config: BertConfig, data: PretrainingConfig, world: World) -> None:
        self.config = config
        self._data = data
        self._manifests: list[Manifest] = []
        self._masking: dict[str, Any] | None = None
        limits = Limits(
            config.vocab_size,
            config.type_vocab_size,
            config.max_position_embeddings,
            data.max_seq_length,
            data.max_predictions_per_seq,
        )
        self.train_data = self._open(data.train_sources, limits, world)
        self._eval_data = self._open(data.eval_sources, limits, world)
        with world.failing_together():
            self._vocab = self._agreed_vocabulary()
            if data.dynamic_masking and self.train_data:
                self._mask_dynamically(self.train_data)

    def build_model(self, options: ModelOptions) -> BertForPretraining:
        return BertForPretraining(self.config, options)

    def losses(self, batch: Batch, dropout_key: tf.Tensor | None) -> dict[str, tf.Tensor]:
        token_losses, pair_losses = self.model.losses(batch, dropout_key)
        return {
            "mlm_loss": tf.reduce_sum(token_losses * batch.position_weights),
            "nsp_loss": tf.reduce_sum(pair_losses * batch.example_weights),
        }

    def outputs(self, batch: Batch) -> Outputs:
        token_logits, pair_logits = self.model(batch)
        return Outputs(_score(pair_logits, batch.labels), _score(token_logits, batch.position_labels))

    def evaluate(self, predict: Predict) -> dict[str, float]:
        predictions = predict(self._eval_data, limit=self._data.max_eval_examples)
        metrics = {
            f"{head}_{name}": float(np.sum(values, dtype=np.float64) / max(1, len(values)))
            for head, columns in (
                ("masked_lm", predictions.per_position),
                ("next_sentence", predictions.per_example),
            )
            for name, values in columns.items()
        }
        return {"loss": metrics["masked_lm_loss"] + metrics["next_sentence_loss"], **metrics}

    def run_files(self) -> Mapping[str, str]:
        manifest = self._manifests[0] if self._manifests else None
        contents = {"data_manifest.json": files.read_text(manifest.path)} if manifest else {}
        if self._vocab:
            contents |= tokenizer_files(self._vocab, manifest.do_lower_case if manifest else None)
        return contents

    def settings(self) -> Mapping[str, Any]:
        return {"--dynamic_masking": self._masking or False}

    def _open(self, sources: Sequence[str], limits: Limits, world: World) -> PretrainingRecords | None:
        if not sources:
            return None
        records = RecordSet(sources, world)
        with world.failing_together():
            one_per_folder = {os.path.dirname(path): path for path in records.paths}
            for manifest in filter(None, map(find_manifest, one_per_folder.values())):
                manifest.check(records.counts)
                self._manifests.append(manifest)
            return PretrainingRecords(records, limits, world.rank, world.size)

    def _agreed_vocabulary(self) -> Vocabulary | None:
        """The vocabulary, if any is known. The flag, the manifests and the weights must name the same one."""
        sources = filter(
            None, [self._data.vocab_file, *(manifest.vocab_file for manifest in self._manifests)]
        )
        vocabularies = [load_vocab(source) for source in dict.fromkeys(sources)]
        if inherited := self._data.inherited_vocab:
            vocabularies.append(inherited)
        for vocab in vocabularies:
            if vocab.pieces != vocabularies[0].pieces:
                raise UserError(
                    f"The vocabularies {vocabularies[0].source} ({len(vocabularies[0]):,} pieces) and "
                    f"{vocab.source} ({len(vocab):,} pieces) differ. "
                    "Create all records with the model's vocabulary."
                )
            vocab.check_fits(self.config.vocab_size)
        return vocabularies[0] if vocabularies else None

    def _mask_dynamically(self, records: PretrainingRecords) -> None:
        if self._vocab is None:
            raise UserError(
                "--dynamic_masking needs the vocabulary. These records have no manifest: pass --vocab_file."
            )
        probability, whole_word = self._data.masked_lm_prob, self._data.do_whole_word_mask
        manifest = self._manifests[0] if self._manifests else None
        if probability is None:
            probability = manifest.masked_lm_prob if manifest else _DEFAULT_MASKED_LM_PROB
        if whole_word is None:
            whole_word = bool(manifest and manifest.do_whole_word_mask)
        self._masking = {"masked_lm_prob": probability, "do_whole_word_mask": whole_word}
        masker = Masker(self._vocab.pieces, probability, records.max_positions, whole_word)
        records.mask_dynamically(masker, len(self._vocab), self._data.seed)


def _score(logits: tf.Tensor, labels: tf.Tensor) -> dict[str, tf.Tensor]:
    correct = tf.argmax(logits, -1, tf.int32) == labels
    return {"loss": ops.cross_entropy(logits, labels), "accuracy": tf.cast(correct, tf.float32)}
