"""The parts that time `transformers` on PyTorch, set up as someone who wants speed would set it up.

python -m benchmarks.gpu.peer eager|compiled FOLDER CASE DEVICE
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import pytorch_peer
from benchmarks.gpu.folder import read_cases
from benchmarks.gpu.parts import Figures, Measure, serve
from benchmarks.gpu.stopwatch import resident_peak_bytes, time_training


class _Trainer:
    def __init__(self, peer: pytorch_peer.Peer, examples: Path) -> None:
        self._peer = peer
        # No example is padded, so there is no mask, which lets PyTorch choose its fastest attention.
        self._batch = {name: torch.from_numpy(x).to(peer.device) for name, x in np.load(examples).items()}

    def step(self) -> None:
        self._loss = self._peer.backward(self._batch)

    def update(self) -> None:
        self._peer.update()

    def train(self) -> None:
        self._peer.optimizer.zero_grad()
        self.step()
        self.update()

    def wait(self) -> float:
        return self._loss.item()  # The copy queues behind all other work.


def prepare(mode: str, folder: str, name: str, device: str) -> Measure:
    case = read_cases(Path(folder))[name]
    peer = pytorch_peer.Peer(case.config, device, half_precision=True)
    trainer, on_gpu = _Trainer(peer, Path(folder, case.examples_file)), device == "cuda"
    if mode == "compiled":
        peer.compile_by_layer()
        # The layers share their compiled code, and one layer leaves memory for the parts that prepare now.
        encoder = peer.model.bert.encoder
        layers, encoder.layer = encoder.layer, encoder.layer[:1]
        trainer.step()
        trainer.wait()
        encoder.layer = layers
        peer.optimizer.zero_grad()
        torch.cuda.empty_cache()

    def measure() -> Figures:
        return time_training(trainer, device) | {
            "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else resident_peak_bytes(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        }

    return measure


if __name__ == "__main__":
    serve(lambda: prepare(*sys.argv[1:]))
