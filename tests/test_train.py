"""`bert-recipe train`, from text to an exported model."""

import json
import re
import sys
from pydoc_data.topics import topics

import pytest

from bert_recipe import UserError
from bert_recipe.cli import train_defaults
from bert_recipe.cli.main import run_command
from tests import processes


def test_text_becomes_a_model_over_two_calls(tmp_path):
    corpus, output = tmp_path / "my text", tmp_path / "out $HOME"
    corpus.mkdir()
    (corpus / "manual.jsonl").write_text(
        "".join(json.dumps({"text": text[:1500]}) + "\n" for text in topics.values())
    )
    argv = [f"--text={corpus}", f"--output_dir={output}", "--max_seq_length=32", "--vocab_size=300"]

    def train(*more):
        printed = processes.run("-m", "bert_recipe", "train", *argv, *more).stdout
        return re.findall(r"^\$ bert-recipe (\S+)", printed, re.MULTILINE), printed

    commands, printed = train("--num_train_steps=3", "--", "--max_run_seconds=0")
    assert commands == ["build-vocab", "create-pretraining-data", "pretrain"]
    assert f"'--output_dir={output}/run'" in printed
    assert not (output / "model").exists()

    commands, printed = train("--", "--max_batch_shapes=1")
    assert commands == ["pretrain", "report", "export"]
    assert "Evaluation at step 3" in printed
    assert json.loads((output / "model/config.json").read_text())["vocab_size"] == 300
    assert (output / "model/model.safetensors").exists()
    assert (output / "run/report.png").exists()

    for change, message in [
        ("--max_seq_length=64", "--max_seq_length=32, not 64"),
        ("--init_checkpoint=x", "Drop --vocab_size"),
    ]:
        with pytest.raises(UserError, match=message):
            run_command("train", [*argv, change])
    with pytest.raises(UserError, match="Did you mean --seed"):
        run_command("train", [*argv, "--", "--sede=1"])


@pytest.mark.parametrize(
    ("gpu", "tokens", "expected"),
    [
        (False, 10**9, train_defaults.Training("tiny", 33, 2000, 0.0051, False)),
        (True, 12 * 10**6, train_defaults.Training("mini", 258, 18605, 0.0071, True)),
    ],
)
def test_defaults_follow_the_text_and_the_machine(monkeypatch, gpu, tokens, expected):
    monkeypatch.setattr(train_defaults, "has_gpu", lambda: gpu)
    text = train_defaults.Text("", 128, 30522, tokens, tokens // 100, False)
    assert train_defaults.training(text, 3, False) == expected


def test_ranks_without_horovod_are_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod", None)
    with pytest.raises(UserError, match="--num_ranks=2 needs Horovod"):
        run_command("train", [f"--text={__file__}", f"--output_dir={tmp_path / 'run'}", "--num_ranks=2"])
    assert not (tmp_path / "run").exists()
