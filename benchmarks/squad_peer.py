"""SQuAD 1.1 with `transformers` on PyTorch, for `benchmarks.fine_tuning`. It uses nothing of bert-recipe."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

MAX_ANSWER_PIECES = 30
MODEL_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
Window = dict[str, Any]


def read_windows(path: str, tokenizer: Any, settings: argparse.Namespace) -> Iterator[Window]:
    for article in json.loads(Path(path).read_text("utf-8"))["data"]:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                yield from cut(question, paragraph["context"], tokenizer, settings)


def cut(
    question: dict[str, Any], context: str, tokenizer: Any, settings: argparse.Namespace
) -> Iterator[Window]:
    head = tokenizer(question["question"])["input_ids"]
    passage = tokenizer(context, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    start = question["answers"][0]["answer_start"]
    end = start + len(question["answers"][0]["text"])
    inside = [n for n, (left, right) in enumerate(passage["offset_mapping"]) if left < end and right > start]
    width = settings.max_seq_length - len(head) - 1
    for first in range(0, len(passage["input_ids"]), min(width, settings.doc_stride)):
        tail = [*passage["input_ids"][first : first + width], tokenizer.sep_token_id]
        has_answer = inside and first <= inside[0] and inside[-1] < first + width
        yield {
            "input_ids": head + tail,
            "token_type_ids": [0] * len(head) + [1] * len(tail),
            "attention_mask": [1] * len(head + tail),
            "target": [len(head) + inside[side] - first if has_answer else 0 for side in (0, -1)],
            "id": question["id"],
            "context": context,
            "head": len(head),
            "offsets": passage["offset_mapping"][first : first + width],
        }
        if first + width >= len(passage["input_ids"]):
            return


def pad(windows: list[Window]) -> dict[str, torch.Tensor]:
    return {
        name: torch.nn.utils.rnn.pad_sequence([torch.tensor(w[name]) for w in windows], batch_first=True)
        for name in MODEL_INPUTS
    }


def train(model: Any, windows: list[Window], settings: argparse.Namespace) -> None:
    size = settings.train_batch_size
    steps = len(windows) * settings.num_train_epochs // size
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, settings.learning_rate, eps=1e-6, fused=True)
    warmup = int(steps * settings.warmup_proportion)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warmup, steps)
    order = torch.cat([torch.randperm(len(windows)) for _ in range(settings.num_train_epochs)])
    model.train()
    for numbers in order.split(size)[:steps]:
        batch = [windows[number] for number in numbers]
        starts, ends = torch.tensor([window["target"] for window in batch]).T
        model(**pad(batch), start_positions=starts, end_positions=ends).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.inference_mode()
def answer(model: Any, windows: list[Window], batch_size: int) -> dict[str, str]:
    model.eval()
    best: dict[str, tuple[float, str]] = {}
    windows = sorted(windows, key=lambda window: len(window["input_ids"]))
    for at in range(0, len(windows), batch_size):
        batch = windows[at : at + batch_size]
        output = model(**pad(batch))
        for window, starts, ends in zip(batch, output.start_logits, output.end_logits, strict=True):
            offsets = window["offsets"]
            passage = slice(window["head"], window["head"] + len(offsets))
            scores = starts[passage, None] + ends[None, passage]
            allowed = torch.ones_like(scores, dtype=torch.bool).triu().tril(MAX_ANSWER_PIECES - 1)
            first, last = divmod(int(scores.masked_fill(~allowed, -torch.inf).argmax()), len(offsets))
            found = float(scores[first, last]), window["context"][offsets[first][0] : offsets[last][1]]
            best[window["id"]] = max(found, best.get(window["id"], found))
    return {key: text for key, (_, text) in best.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for kind, names in (
        (str, "init_checkpoint train_file predict_file output_dir"),
        (int, "max_seq_length doc_stride train_batch_size predict_batch_size num_train_epochs seed"),
        (float, "learning_rate warmup_proportion"),
    ):
        for name in names.split():
            parser.add_argument(f"--{name}", type=kind, required=True)
    settings = parser.parse_args()

    torch.manual_seed(settings.seed)
    tokenizer = transformers.BertTokenizer.from_pretrained(settings.init_checkpoint)
    model = transformers.BertForQuestionAnswering.from_pretrained(settings.init_checkpoint)
    train(model, list(read_windows(settings.train_file, tokenizer, settings)), settings)
    held_out = list(read_windows(settings.predict_file, tokenizer, settings))
    Path(settings.output_dir).mkdir(parents=True, exist_ok=True)
    answers = answer(model, held_out, settings.predict_batch_size)
    Path(settings.output_dir, "predictions.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
