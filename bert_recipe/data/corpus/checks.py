"""Whether a corpus and the settings can give records worth training on."""

import logging

import numpy as np

from bert_recipe.data.corpus.settings import Corpus, RecordSettings
from bert_recipe.data.corpus.store import TokenStore
from bert_recipe.data.manifest import SplitSummary
from bert_recipe.data.vocabulary import UNK, Vocabulary
from bert_recipe.errors import UserError

logger = logging.getLogger(__name__)

_DEFAULT_EVAL_FRACTION = 0.01
_FEWEST_DOCUMENTS = 2  # In a split, because a random second segment comes from another document.
_FEWEST_DOCUMENTS_TO_HOLD_OUT = 20  # Unless the user asks for it.
_SHORT_DOCUMENTS_REMEDY = (
    "Blank lines should stand between documents only. If each file is one document, pass "
    "--document_end=file; if a line holds several sentences, --layout=paragraphs."
)


def warn_of_low_prediction_cap(settings: RecordSettings) -> None:
    wanted = round(settings.max_seq_length * settings.masked_lm_prob)
    if settings.max_predictions_per_seq < 0.9 * wanted:
        logger.warning(
            f"--max_predictions_per_seq={settings.max_predictions_per_seq} is below "
            f"{settings.masked_lm_prob:.0%} of --max_seq_length={settings.max_seq_length}, so fewer tokens "
            f"are masked. Raise it to {wanted}."
        )


def check_corpus(corpus: Corpus, store: TokenStore, vocabulary: Vocabulary) -> None:
    documents = len(store.documents)
    if documents == 0:
        raise no_text(corpus)
    if documents < _FEWEST_DOCUMENTS:
        raise UserError(
            f"{corpus} is a single document, so no random next sentence can come from another. Put a blank "
            "line between documents or chapters, or pass --document_end=line if each line is one."
        )
    if store.sentence_count == documents:
        raise UserError(
            f"Each of the {documents:,} documents in {corpus} is a single sentence, so none has a true next "
            f"sentence. {_SHORT_DOCUMENTS_REMEDY}"
        )
    unknown_id = vocabulary.pieces.index(UNK)
    unknown = sum(np.count_nonzero(tokens == unknown_id) for _, tokens in store.tokens.chunks())
    if (share := unknown / len(store.tokens)) > 0.05:
        logger.warning(
            f"{share:.0%} of the tokens are {UNK}, so {vocabulary.source} does not suit this text. Check "
            "--do_lower_case and --encoding, or make a vocabulary with bert-recipe build-vocab."
        )


def no_text(corpus: Corpus) -> UserError:
    return UserError(f"There is no text in {corpus}. Check --input_file.")


def count_eval_documents(documents: int, eval_fraction: float | None) -> int:
    if eval_fraction is None:
        if documents < _FEWEST_DOCUMENTS_TO_HOLD_OUT:
            logger.warning(
                "With only %d documents, none is held out. Set --eval_fraction to get eval/.", documents
            )
            return 0
        eval_fraction = _DEFAULT_EVAL_FRACTION
    count = max(_FEWEST_DOCUMENTS, round(documents * eval_fraction)) if eval_fraction else 0
    if documents - count < _FEWEST_DOCUMENTS:
        raise UserError(
            f"--eval_fraction={eval_fraction:g} holds out {count} of {documents} documents, but training and "
            f"evaluation need {_FEWEST_DOCUMENTS} each. Add documents, or lower it; 0 holds out none."
        )
    return count


def warn_of_few_true_pairs(train: SplitSummary) -> None:
    if (share := train.random_pairs / train.records) > 0.75:
        logger.warning(
            f"{share:.0%} of the pairs are random instead of about half, because many documents are a single "
            f"sentence or many sentences fill --max_seq_length. {_SHORT_DOCUMENTS_REMEDY}"
        )
