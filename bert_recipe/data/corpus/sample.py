"""Records of a text that every machine has: Python's language reference."""

import json
import logging
import os
from pydoc_data.topics import topics

from bert_recipe.data.corpus.creation import create_records
from bert_recipe.data.corpus.output import RecordFolder
from bert_recipe.data.corpus.settings import Corpus, RecordSettings, VocabConfig
from bert_recipe.data.corpus.vocab_training import build_vocab

VOCAB_SIZE = 1024


def make_sample_records(scratch: str, settings: RecordSettings) -> str:
    """Works in the folder `scratch`, and returns the records' folder there."""
    text, records = os.path.join(scratch, "manual.jsonl"), os.path.join(scratch, "records")
    with open(text, "w") as file:
        file.writelines(json.dumps({"text": _prose(topic)}) + "\n" for topic in topics.values())
    source = Corpus((text,))
    # The tools' own reports would only name temporary files.
    tools = logging.getLogger(__package__)
    tools.setLevel(logging.ERROR)
    tokenizer = build_vocab(
        VocabConfig(corpus=source, output_file=f"{scratch}/vocab.txt", vocab_size=VOCAB_SIZE)
    )
    create_records(source, tokenizer, settings, RecordFolder(records, 0.1), num_workers=1)
    tools.setLevel(logging.NOTSET)
    return records


def _prose(topic: str) -> str:
    """A topic's paragraphs, one a line, without its tables, rules and most of its code."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in topic.split("\n\n"))
    return "\n".join(text for text in paragraphs if sum(map(str.isalpha, text)) > 0.7 * len(text) > 30)
