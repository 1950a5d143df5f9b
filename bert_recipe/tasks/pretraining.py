"""Pre-training: predict the masked tokens, and whether the second segment follows the first."""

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
from bert_recipe.data.tokenization import FullTokenizer
from bert_recipe.data.vocabulary import Vocabulary, load_vocab, tokenizer_files
from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.model import ops
from bert_recipe.model.config import ModelConfig
from bert_recipe.model.heads import PretrainingModel
from bert_recipe.model.layers import ModelOptions
from bert_recipe.tasks.configs import PretrainConfig
from bert_recipe.tasks.inputs import Sources
from bert_recipe.training.task import Outputs, Predict, Task

_DEFAULT_MASKED_LM_PROB = 0.15


class Pretraining(Task):
    name = "pretraining"
    config: ModelConfig
    model: PretrainingModel

    def __init__(
        self,
        model: ModelConfig,
        inherited: Vocabulary | None,
        sources: Sources,
        settings: PretrainConfig,
        world: World,
    ) -> None:
        """`inherited` is the vocabulary that the starting weights go with."""
        self.config, self._settings, data = model, settings, settings.data
        self._manifests: list[Manifest] = []
        self._masking: dict[str, Any] | None = None
        limits = Limits(
            model.vocab_size,
            model.segment_count,
            model.max_length,
            data.max_seq_length,
            data.max_predictions_per_seq,
        )
        self.train_data = records = self._open(sources.train, limits, world) if settings.do_train else None
        self._eval_data = self._open(sources.held_out, limits, world) if settings.evaluates else None
        with world.failing_together():
            self._vocab = self._agreed_vocabulary(inherited)
            if data.dynamic_masking and records:
                self._mask_dynamically(records)

    def build_model(self, options: ModelOptions) -> PretrainingModel:
        return PretrainingModel(self.config, options)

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
        limit = self._settings.data.max_eval_steps * self._settings.batch.eval_batch_size
        predictions = predict(self._eval_data, limit=limit or None)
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

    def identity(self) -> Mapping[str, Any]:
        return {"--dynamic_masking": self._masking or False}

    def _open(self, sources: Sequence[str], limits: Limits, world: World) -> PretrainingRecords:
        records = RecordSet(sources, world)
        with world.failing_together():
            one_per_folder = {os.path.dirname(path): path for path in records.paths}
            for manifest in filter(None, map(find_manifest, one_per_folder.values())):
                manifest.check(records.counts)
                self._manifests.append(manifest)
            return PretrainingRecords(records, limits, world.rank, world.size)

    def _agreed_vocabulary(self, inherited: Vocabulary | None) -> Vocabulary | None:
        """The vocabulary, if any is known. The flag, the manifests and the weights must name the same one."""
        sources = filter(
            None, [self._settings.vocab_file, *(manifest.vocab_file for manifest in self._manifests)]
        )
        vocabularies = [load_vocab(source) for source in dict.fromkeys(sources)]
        if inherited:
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
        probability, whole_word = self._settings.data.masked_lm_prob, self._settings.data.do_whole_word_mask
        manifest = self._manifests[0] if self._manifests else None
        if probability is None:
            probability = manifest.masked_lm_prob if manifest else _DEFAULT_MASKED_LM_PROB
        if whole_word is None:
            whole_word = bool(manifest and manifest.do_whole_word_mask)
        self._masking = {"masked_lm_prob": probability, "do_whole_word_mask": whole_word}
        masker = Masker(
            FullTokenizer(self._vocab, check_case=False), probability, records.max_positions, whole_word
        )
        records.mask_dynamically(masker, self._settings.seed)


def _score(logits: tf.Tensor, labels: tf.Tensor) -> dict[str, tf.Tensor]:
    correct = tf.argmax(logits, -1, tf.int32) == labels
    return {"loss": ops.cross_entropy(logits, labels), "accuracy": tf.cast(correct, tf.float32)}
