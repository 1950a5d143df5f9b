"""How a rank takes its GPU. TensorFlow's devices and Horovod are stand-ins, so this runs on any machine."""

from types import SimpleNamespace

import pytest
import tensorflow as tf

from bert_recipe.cli import training_flags
from bert_recipe.cli.main import load_command
from bert_recipe.distributed import watchdog, world
from bert_recipe.training import runtime


@pytest.mark.parametrize(
    ("gpus", "visible", "nccl", "precision", "taken", "warning"),
    [
        (4, None, True, "--use_fp16", 3, None),
        (1, "3", True, "--use_bf16", 0, None),  # As under a scheduler that binds a GPU to each task.
        (2, None, True, "--use_fp16", 1, "4 ranks share this host's 2 GPUs"),
        (4, None, False, "--use_fp16", 3, "Horovod has no NCCL"),
        (4, None, True, "--nouse_fp16", 3, "trains in float32"),
    ],
)
def test_the_last_of_four_ranks(monkeypatch, caplog, gpus, visible, nccl, precision, taken, warning):
    ranks = SimpleNamespace(
        rank=3, size=4, local_rank=3, local_size=4, hvd=SimpleNamespace(nccl_built=lambda: nccl)
    )
    calls = []
    monkeypatch.setattr(world, "join", lambda *_, **__: ranks)
    monkeypatch.setattr(watchdog, "start", lambda *_: None)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: list(range(gpus)))
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(
        tf.config.experimental, "set_memory_growth", lambda *arguments: calls.append(arguments)
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    _, flags = load_command("pretrain")
    flags.parse(["--output_dir=unused", precision])

    runtime.start(training_flags.to_config(flags, can_evaluate=False))
    assert calls == [(taken, "GPU"), (taken, True)]
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])
