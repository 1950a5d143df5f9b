"""The likeliest pieces for the gaps in a sentence."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from bert_recipe.data.vocabulary import CLS, MASK, SEP
from bert_recipe.errors import UserError
from bert_recipe.model.trained import TrainedModel


class Candidate(NamedTuple):
    piece: str
    probability: float


def fill_mask(model: TrainedModel, text: str, top_k: int = 5) -> list[list[Candidate]]:
    """The candidates for each `[MASK]` in `text`, likeliest first. Each gap is filled by itself."""
    tokenizer = model.require_tokenizer()
    tokenizer.vocabulary.require(MASK)
    first, *rest = map(tokenizer.tokenize, text.split(MASK))
    tokens = [CLS, *first, *(token for stretch in rest for token in (MASK, *stretch)), SEP]
    if len(tokens) > (limit := model.config.max_length):
        raise UserError(f"The text has {len(tokens)} tokens, and the model takes {limit}. Shorten it.")

    states = model.encoder(tf.constant([tokenizer.convert_tokens_to_ids(tokens)])).sequence_output[0]
    at_gaps = tf.boolean_mask(states, [token == MASK for token in tokens])
    pieces = tokenizer.vocabulary.pieces  # Fewer than the logits, if the model's vocabulary is padded.
    probabilities = tf.nn.softmax(model.masked_language_logits(at_gaps)).numpy()[:, : len(pieces)]
    return [
        [Candidate(pieces[index], float(row[index])) for index in (-row).argsort(kind="stable")[:top_k]]
        for row in probabilities
    ]


def describe(text: str, gaps: Sequence[Sequence[Candidate]]) -> str:
    lines = [text]
    for number, candidates in enumerate(gaps, 1):
        if len(gaps) > 1:
            lines.append(f"{MASK} {number}:")
        lines += [f"  {probability:6.1%}  {piece}" for piece, probability in candidates]
    return "\n".join(lines)
