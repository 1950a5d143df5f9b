"""The rules for naming weights that all architectures follow, and the pieces of their tables of names.

An encoder keeps its weights under `<encoder>/embeddings`, `<encoder>/encoder/layer_<n>` and
`<encoder>/pooler`. Heads have the names that they have in Google's code, whatever the encoder.
"""

import posixpath
import re

Table = dict[str, str]  # From our names to those of transformers. "#" stands for the number of a layer.

WORD_EMBEDDINGS = "/embeddings/word_embeddings"  # After the name of the encoder.
MASKED_LANGUAGE = "cls/predictions"
NEXT_SENTENCE = "cls/seq_relationship"
WORD_BIAS = f"{MASKED_LANGUAGE}/output_bias"
# transformers may store the word embeddings and `WORD_BIAS` a second time. We have no such variables.
DECODER_WEIGHTS, DECODER_BIAS = f"{MASKED_LANGUAGE}/decoder/weights", f"{MASKED_LANGUAGE}/decoder/bias"
TASK_SCOPES = {
    "classification": "",
    "regression": "",
    "question_answering": "cls/squad",
    "token_classification": "cls/tagger",
}


def translate(name: str, table: Table) -> str | None:
    if not (number := re.search(r"\d+", name)):
        return table.get(name)
    found = table.get(name.replace(number[0], "#", 1))
    return found and found.replace("#", number[0])


def dense(ours: str, theirs: str) -> Table:
    """transformers stores a `kernel` transposed."""
    return {f"{ours}/kernel": f"{theirs}.weight", f"{ours}/bias": f"{theirs}.bias"}


def norm(ours: str, theirs: str) -> Table:
    return {f"{ours}/LayerNorm/gamma": f"{theirs}.weight", f"{ours}/LayerNorm/beta": f"{theirs}.bias"}


def linear_head(ours: str, theirs: str) -> Table:
    ours = posixpath.join(ours, "output")
    return {f"{ours}_weights": f"{theirs}.weight", f"{ours}_bias": f"{theirs}.bias"}
