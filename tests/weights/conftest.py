import logging

import pytest

from tests import processes, synthetic
from tests.weights import toys


@pytest.fixture(autouse=True)
def _capture_the_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bert_recipe"), "propagate", True)
    caplog.set_level(logging.INFO, "bert_recipe")


@pytest.fixture(scope="session")
def lamb_run(tmp_path_factory):
    """A real run with LAMB, accumulation and fp16. Its config and vocabulary come with its first weights."""
    folder = tmp_path_factory.mktemp("lamb")
    processes.run(
        "run_pretraining.py",
        f"--init_checkpoint={toys.write_safetensors(folder / 'start')}",
        f"--input_files_dir={synthetic.write_records(folder / 'records')}",
        f"--output_dir={folder / 'run'}",
        *("--optimizer_type=lamb", "--num_accumulation_steps=2", "--use_fp16", "--init_loss_scale=64"),
        *("--num_train_steps=2", "--num_warmup_steps=0", "--learning_rate=0.01", "--train_batch_size=4"),
        *("--nouse_xla", "--nopack_sequences"),
    )
    return folder / "run"
