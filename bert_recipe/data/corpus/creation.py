"""Text to records, in three passes that each hold a bounded amount in memory.

1. Tokenize the documents into one array of ids on disk.
2. Pair them `dupe_factor` times. A pair is two ranges of that array, and goes to disk too.
3. Visit the pairs in a random permutation, and mask and write each. That is a shuffle of the whole corpus.

Tasks are cut and seeded without regard to the workers, and their results are used in order. So the output
is the same for any number of workers.
"""

import dataclasses
import functools
import itertools
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from bert_recipe import files
from bert_recipe.data.corpus import checks
from bert_recipe.data.corpus.assembly import Assembler, AssemblyTask
from bert_recipe.data.corpus.documents import Document, read_documents
from bert_recipe.data.corpus.encoder import DocumentEncoder, EncodedDocuments, token_dtype
from bert_recipe.data.corpus.output import RecordFiles, RecordFolder, finished_name
from bert_recipe.data.corpus.pairing import PairingTask, make_pairs, pairing_tasks
from bert_recipe.data.corpus.settings import Corpus, RecordSettings
from bert_recipe.data.corpus.sources import Source, find_sources
from bert_recipe.data.corpus.store import Split, TokenStore
from bert_recipe.data.corpus.workers import Workers
from bert_recipe.data.manifest import SplitSummary
from bert_recipe.data.progress import show_progress
from bert_recipe.data.tokenization import FullTokenizer
from bert_recipe.data.vocabulary import CLS, MASK, SEP, UNK, Vocabulary
from bert_recipe.distributed.launcher import available_cores
from bert_recipe.errors import UserError

logger = logging.getLogger(__name__)

_CHARACTERS_PER_TASK = 1 << 18
_POSITIONS_PER_TASK = 1 << 17


@dataclasses.dataclass
class _Tools:
    """What a worker needs. The costly parts are built where they are first used."""

    # Sent along, the pieces would overfill a new worker's pipe, and the workers would start one at a time.
    pieces_file: Path
    settings: RecordSettings
    language: str

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _Tools, (self.pieces_file, self.settings, self.language)

    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(tuple(files.read_json(self.pieces_file)))

    @functools.cached_property
    def _encoder(self) -> DocumentEncoder:
        tokenizer = FullTokenizer(self._vocabulary(), self.settings.do_lower_case, check_case=False)
        return DocumentEncoder(tokenizer, self.language, self.settings.max_pair_length)

    @functools.cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self._vocabulary(), self.settings)

    def encode(self, documents: list[Document]) -> EncodedDocuments:
        return self._encoder.encode(documents)

    def pair(self, task: PairingTask) -> tuple[int, np.ndarray]:
        return len(task.documents), make_pairs(task, self.settings)

    def assemble(self, task: AssemblyTask) -> bytes:
        return self._assembler.assemble(task)


def create_records(
    corpus: Corpus,
    vocabulary: Vocabulary,
    settings: RecordSettings,
    output: RecordFiles | RecordFolder,
    num_workers: int | None = None,
) -> dict[str, SplitSummary]:
    """Writes the records and returns what each split holds. Earlier output stays until the new is whole."""
    vocabulary.require(UNK, CLS, SEP, MASK)
    vocabulary.check_case(settings.do_lower_case)
    checks.warn_of_low_prediction_cap(settings)
    sources = find_sources(
        corpus.inputs, exclude=[*output.paths, *filter(os.path.isfile, [vocabulary.source])]
    )
    try:
        with output.open(vocabulary) as scratch:
            tools = _Tools(scratch / "pieces.json", settings, corpus.language)
            tools.pieces_file.write_text(json.dumps(vocabulary.pieces))
            store = TokenStore(scratch, token_dtype(vocabulary))
            summaries = {}
            with Workers(tools, num_workers or available_cores()) as workers:
                _tokenize(corpus, sources, store, workers)
                checks.check_corpus(corpus, store, vocabulary)
                held_out = checks.count_eval_documents(len(store.documents), output.eval_fraction)
                for split in store.split(held_out, settings.random_seed):
                    _pair(split, settings.dupe_factor if split.name == "train" else 1, workers)
                    shards = output.partial_shards(split.name, len(split.pairs) * settings.max_seq_length)
                    counts = _write(split, shards, settings, workers)
                    summaries[split.name] = _summarize(split, counts, settings)
            output.publish(vocabulary, settings, summaries)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Make room, or write elsewhere.") from None
    checks.warn_of_few_true_pairs(summaries["train"])
    logger.info("Wrote %s", output)
    return summaries


def _tokenize(corpus: Corpus, sources: Sequence[Source], store: TokenStore, workers: Workers[_Tools]) -> None:
    with show_progress("Tokenizing", sum(source.size for source in sources)) as advance:
        for encoded in workers.map(_Tools.encode, _batches(read_documents(corpus, sources, advance))):
            store.extend(encoded)
    logger.info(
        f"Read {len(store.documents):,} documents, {store.sentence_count:,} sentences, "
        f"{len(store.tokens):,} tokens."
    )


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    characters = 0
    for document in documents:
        batch.append(document)
        if (characters := characters + sum(map(len, document.lines))) >= _CHARACTERS_PER_TASK:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _pair(split: Split, repeats: int, workers: Workers[_Tools]) -> None:
    with show_progress(f"Pairing {split.name}", len(split.documents) * repeats) as advance:
        for document_count, pairs in workers.map(_Tools.pair, pairing_tasks(split, repeats)):
            split.pairs.extend(pairs)
            advance(document_count)


def _write(
    split: Split, shards: list[Path], settings: RecordSettings, workers: Workers[_Tools]
) -> dict[str, int]:
    """Fills the shards evenly, and returns their record counts by name."""
    total, step = len(split.pairs), max(1, _POSITIONS_PER_TASK // settings.max_seq_length)
    bounds = (total * number // len(shards) for number in range(len(shards) + 1))
    shares = list(itertools.starmap(range, itertools.pairwise(bounds)))
    tasks = (
        AssemblyTask(split, share[at : at + step]) for share in shares for at in range(0, len(share), step)
    )
    blocks = workers.map(_Tools.assemble, tasks)
    with show_progress(f"Writing {split.name}", total) as advance:
        for shard, share in zip(shards, shares, strict=True):
            with shard.open("wb") as file:
                for at in range(0, len(share), step):
                    file.write(next(blocks))
                    advance(min(step, len(share) - at))
            files.sync(shard)
    return {finished_name(shard): len(share) for shard, share in zip(shards, shares, strict=True)}


def _summarize(split: Split, shards: dict[str, int], settings: RecordSettings) -> SplitSummary:
    records = len(split.pairs)
    tokens, random_pairs = records * (settings.max_seq_length - settings.max_pair_length), 0
    for _, pairs in split.pairs.chunks():
        tokens += int(pairs["a_length"].sum() + pairs["b_length"].sum())
        random_pairs += int(pairs["is_random"].sum())
    logger.info(
        f"{split.name}: {records:,} records from {len(split.documents):,} documents, "
        f"{1 - tokens / (records * settings.max_seq_length):.1%} padding, "
        f"{random_pairs / records:.1%} random pairs."
    )
    return SplitSummary(len(split.documents), records, tokens, random_pairs, shards)
