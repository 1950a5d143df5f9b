"""`transformers`' ModernBERT on PyTorch, run by `benchmarks.long_context` in its own environment.

    python modernbert_peer.py eager|compiled CONFIG BATCHES.npz

It prints a line after each update. It has fused attention and fused AdamW, and projects onto the vocabulary
at masked positions only. A batch without padding gets no mask, which lets attention take its fastest path.
"""

import sys
from typing import Any

import numpy as np
import torch
import transformers


def main(mode: str, config_file: str, batches_file: str) -> None:
    config = transformers.ModernBertConfig.from_pretrained(config_file, attn_implementation="sdpa")
    model: Any = transformers.ModernBertForMaskedLM(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def head_loss(states: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(model.decoder(model.head(states)), labels)

    loss_of, encoder = head_loss, model.model
    if mode == "compiled":
        loss_of, encoder = torch.compile(head_loss), torch.compile(encoder, dynamic=False)
    arrays = np.load(batches_file)
    for ids, is_real, is_masked in zip(*(torch.from_numpy(arrays[name]) for name in arrays), strict=True):
        states = encoder(ids, None if is_real.all() else is_real).last_hidden_state
        loss = loss_of(states[is_masked], ids[is_masked])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"update done, loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
