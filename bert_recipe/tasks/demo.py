"""The run that `pretrain` makes when it is given no model and no data: a small BERT on Python's manual."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator

from bert_recipe.data.corpus import sample
from bert_recipe.data.corpus.settings import RecordSettings
from bert_recipe.distributed.world import World
from bert_recipe.errors import UserError
from bert_recipe.model.config import BertConfig
from bert_recipe.tasks.configs import PretrainConfig
from bert_recipe.tasks.inputs import DEMO_RESULTS, Sources

logger = logging.getLogger(__name__)

MODEL = BertConfig(sample.VOCAB_SIZE, 64, 2, num_attention_heads=2, intermediate_size=256, type_vocab_size=2)


@contextlib.contextmanager
def records(config: PretrainConfig, world: World) -> Iterator[Sources]:
    logger.info(
        "This is a demo: a small model learns from Python's language reference. "
        "For a real run, pass --bert_config_file and --input_files_dir."
    )
    length, predictions = config.data.max_seq_length or 64, config.data.max_predictions_per_seq or 10
    settings = RecordSettings(max_seq_length=length, max_predictions_per_seq=predictions, dupe_factor=4)
    # Each rank makes its own identical copy, because ranks on different hosts share no folder.
    with tempfile.TemporaryDirectory(prefix="bert-recipe-demo-") as scratch:
        with world.failing_together():
            folder = sample.make_sample_records(scratch, settings)
        yield Sources([os.path.join(folder, "train")], [], {"demo": [os.path.join(folder, "eval")]})


def fresh_folder() -> str:
    try:
        os.makedirs(DEMO_RESULTS, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=time.strftime("demo-%Y%m%d-%H%M%S-"), dir=DEMO_RESULTS)
    except OSError as error:
        place = os.path.abspath(DEMO_RESULTS)
        raise UserError(f"Cannot write to {place}: {error.strerror}. Pass --output_dir.") from None
    os.chmod(folder, 0o755)
    return os.path.relpath(folder)
