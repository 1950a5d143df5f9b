"""Reads a set of pre-training records from end to end, and reports on it in words."""

import collections
import os
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from bert_recipe import files
from bert_recipe.data import tfrecord
from bert_recipe.data.examples import parse_example
from bert_recipe.data.manifest import find_manifest
from bert_recipe.data.pretraining import FEATURES, PREDICTION_FEATURES, TOKEN_FEATURES
from bert_recipe.data.progress import show_progress
from bert_recipe.data.records import find_record_files
from bert_recipe.data.vocabulary import Vocabulary, load_vocab
from bert_recipe.errors import UserError
from bert_recipe.plurals import counted

Features = dict[str, np.ndarray]

_WIDTH = 100


def describe_records(
    sources: Sequence[str], vocabulary: Vocabulary | None = None, num_examples: int = 3
) -> str:
    """Raises UserError at the first damaged record, or if the counts differ from a manifest's."""
    counts = dict.fromkeys(find_record_files(sources), 0)
    totals: collections.Counter[str] = collections.Counter()
    shapes: collections.Counter[tuple[int, int]] = collections.Counter()
    examples: list[Features] = []
    largest_id = 0
    for path, features in _read(list(counts)):
        counts[path] += 1
        shapes[len(features["input_ids"]), len(features["masked_lm_ids"])] += 1
        totals["positions"] += len(features["input_mask"])
        totals["tokens"] += int(np.count_nonzero(features["input_mask"]))
        totals["targets"] += int(np.count_nonzero(features["masked_lm_weights"]))
        totals["random"] += int(features["next_sentence_labels"][0])
        largest_id = max(largest_id, features["input_ids"].max(), features["masked_lm_ids"].max())
        if len(examples) < num_examples:
            examples.append(features)
    if not (records := shapes.total()):
        raise UserError(f"The files at {', '.join(sources)} hold no records.")

    rows = [("Records", f"{records:,} in {counted(len(counts), 'file')}; all checksums match")]
    for (length, predictions), count in shapes.most_common():
        share = f" ({count:,} records; one run cannot mix shapes)" if len(shapes) > 1 else ""
        rows.append(("Shape", f"{length} tokens, up to {predictions} predictions{share}"))
    rows += [
        ("Mean length", f"{totals['tokens'] / records:.1f} tokens"),
        ("Padding", f"{1 - totals['tokens'] / totals['positions']:.1%}"),
        ("Masked", f"{totals['targets'] / max(totals['tokens'], 1):.1%} of the tokens"),
        (
            "Next sentence",
            f"{1 - totals['random'] / records:.1%} true, {totals['random'] / records:.1%} random",
        ),
        ("Largest id", f"{largest_id:,}"),
    ]
    for manifest in {found.path: found for found in map(find_manifest, counts) if found}.values():
        manifest.check(counts)
        pieces = f"{manifest.vocab_size:,} {'uncased' if manifest.do_lower_case else 'cased'} pieces"
        rows.append(("Manifest", f"{manifest.path}: {pieces}, dupe factor {manifest.dupe_factor}"))
        vocabulary = vocabulary or load_vocab(manifest.vocab_file)
    if vocabulary and largest_id >= len(vocabulary):
        raise UserError(
            f"The records hold id {largest_id:,}, but {vocabulary.source} has only {len(vocabulary):,} "
            "pieces. Give --vocab_file the vocabulary that they were made with."
        )

    lines = [", ".join(sources), *(f"  {name:<15}{value}" for name, value in rows)]
    if examples:
        lines += [
            "",
            "  Targets are shown as {input|answer}."
            + ("" if vocabulary else " --vocab_file turns ids into text."),
        ]
    for features in examples:
        label = "Random" if features["next_sentence_labels"][0] else "True"
        text = f"{label} next: {_decode(features, vocabulary)}"
        lines += ["", textwrap.indent(textwrap.fill(text, _WIDTH, break_on_hyphens=False), "  ")]
    return "\n".join(lines)


def _read(paths: list[str]) -> Iterator[tuple[str, Features]]:
    total = 0 if any(map(files.is_remote, paths)) else sum(map(os.path.getsize, paths))
    with show_progress("Verifying", total) as advance:
        for path in paths:
            for number, (_, payload) in enumerate(tfrecord.read_records(path), 1):
                try:
                    features = _parse(payload)
                except ValueError as error:
                    raise UserError(
                        f"{path}, record {number} is not a pre-training record: {error}."
                    ) from None
                yield path, features
                advance(tfrecord.HEADER.size + len(payload) + tfrecord.FOOTER.size)


def _parse(payload: bytes) -> Features:
    features = parse_example(payload)
    if missing := [name for name in FEATURES if not len(features.get(name, ()))]:
        raise ValueError(f"it has no {', '.join(missing)}")
    for names in (TOKEN_FEATURES, PREDICTION_FEATURES):
        if len({len(features[name]) for name in names}) > 1:
            raise ValueError(f"{', '.join(names)} differ in length")
    return features


def _decode(features: Features, vocabulary: Vocabulary | None) -> str:
    def spell(token_id: int) -> str:
        return vocabulary.pieces[token_id] if vocabulary and token_id >= 0 else str(token_id)

    positions, labels, weights = (features[name].tolist() for name in PREDICTION_FEATURES)
    answers = {
        position: label for position, label, weight in zip(positions, labels, weights, strict=True) if weight
    }
    return " ".join(
        f"{{{spell(token_id)}|{spell(answers[position])}}}" if position in answers else spell(token_id)
        for position, token_id in enumerate(features["input_ids"].tolist())
        if features["input_mask"][position]
    )
