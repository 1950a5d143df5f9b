"""From text to pre-training records and vocabularies, without TensorFlow. `creation` has the outline."""

from bert_recipe.data.corpus.creation import create_records
from bert_recipe.data.corpus.output import RecordFiles, RecordFolder
from bert_recipe.data.corpus.settings import Corpus, RecordSettings
from bert_recipe.data.corpus.vocab_training import build_vocab

__all__ = ["Corpus", "RecordFiles", "RecordFolder", "RecordSettings", "build_vocab", "create_records"]
