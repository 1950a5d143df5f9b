"""`transformers`' BERT on PyTorch, run by `benchmarks.training` in its own environment.

    python pytorch_peer.py stock|eager|compiled CONFIG RECORDS.npz BATCH_SIZE UPDATES

It prints a line after each update. All but `stock` project onto the vocabulary at masked positions only.
"""

import sys
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

IGNORED = -100


def stock_loss(model: Any, batch: dict[str, Any]) -> Any:
    targets = batch["masked_lm_ids"].masked_fill(batch["masked_lm_weights"] == 0, IGNORED)
    labels = torch.full_like(batch["input_ids"], IGNORED).scatter(1, batch["masked_lm_positions"], targets)
    inputs = batch["input_ids"], batch["input_mask"], batch["segment_ids"]
    return model(*inputs, labels=labels, next_sentence_label=batch["next_sentence_labels"]).loss


def tuned_loss(model: Any, batch: dict[str, Any]) -> Any:
    encoded = model.bert(batch["input_ids"], batch["input_mask"], batch["segment_ids"])
    masked = encoded.last_hidden_state.take_along_dim(batch["masked_lm_positions"][..., None], 1)
    token_logits, pair_logits = model.cls(masked, encoded.pooler_output)
    targets = batch["masked_lm_ids"].masked_fill(batch["masked_lm_weights"] == 0, IGNORED)
    token_loss = cross_entropy(token_logits.flatten(0, 1), targets.flatten())
    return token_loss + cross_entropy(pair_logits, batch["next_sentence_labels"].flatten())


def main(mode: str, config_file: str, records_file: str, batch_size: int, updates: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = transformers.BertForPreTraining(transformers.BertConfig.from_json_file(config_file))
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    loss_of = {"stock": stock_loss, "eager": tuned_loss, "compiled": torch.compile(tuned_loss)}[mode]
    records = {name: torch.from_numpy(column).to(device) for name, column in np.load(records_file).items()}
    for start in range(0, updates * batch_size, batch_size):
        loss = loss_of(model, {name: column[start : start + batch_size] for name, column in records.items()})
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"update done, loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
