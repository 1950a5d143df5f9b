"""Tasks that a one-layer model learns in seconds. Their labels follow from the rules stated here."""

import json

import numpy as np

from bert_recipe.cli.main import run_command
from tests.synthetic import VOCAB, write_config

FILLERS = VOCAB[20:40]
ENTITY_TAGS = {"w5": "B-PER", "w6": "I-PER", "w7": "B-LOC"}
MOODS = {"w5": "good", "w6": "bad", "w7": "so-so"}


def model_flags(folder, **changes):
    (folder / "vocab.txt").write_text("\n".join([*VOCAB[:-2], "w", "##x"]))
    config = write_config(
        folder / "config.json", max_position_embeddings=64, initializer_range=0.1, **changes
    )
    return {
        "bert_config_file": config,
        "vocab_file": folder / "vocab.txt",
        "optimizer_type": "adam",
        "bias_correction": True,
        "learning_rate": 0.02,
        "train_batch_size": 16,
        "num_train_steps": 80,
    }


def arguments(**flags):
    common = {"use_xla": False, "max_seq_length": 24, "max_batch_shapes": 1}
    return [f"--{name}={value}" for name, value in (common | flags).items()]


def run(command, **flags):
    run_command(command, arguments(**flags, report_loss=False))


def results(folder, name="eval_results.txt"):
    pairs = (line.split(" = ") for line in (folder / name).read_text().splitlines())
    return {name: float(value) for name, value in pairs}


def tsv(path):
    return [line.split("\t") for line in path.read_text().splitlines()]


def _filler(rng, least, most):
    return rng.choice(FILLERS, rng.integers(least, most + 1)).tolist()


def reviews(count, seed):
    """A text and its label, which is the mood of one of its words."""
    rng = np.random.default_rng(seed)
    keys = rng.choice(list(MOODS), count)
    return [(" ".join([*_filler(rng, 0, 4), key, *_filler(rng, 0, 4)]), MOODS[key]) for key in keys]


def write_csv(path, rows, header=("text", "label")):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def write_sentences(path, count, seed, most_words=8):
    """Every w5 w6 is a person, and every w7 a place. Some words have further pieces."""
    rng = np.random.default_rng(seed)
    blocks = []
    for _ in range(count):
        words = [*_filler(rng, 0, most_words), *[["w5", "w6"], ["w7"]][rng.integers(2)], *_filler(rng, 0, 3)]
        blocks.append("".join(f"{w}{'x' * rng.integers(3)}\t{ENTITY_TAGS.get(w, 'O')}\n" for w in words))
    path.write_text("\n".join(blocks))
    return path


def write_questions(path, count, seed, unanswerable=0.0):
    """The answer is "W5  W6", in a passage of up to three windows."""
    rng = np.random.default_rng(seed)
    paragraphs = []
    for number in range(count):
        before, after = (" ".join(_filler(rng, 1, 14)) for _ in range(2))
        answers = [] if rng.random() < unanswerable else [{"text": "W5  W6", "answer_start": len(before) + 2}]
        context = f"{before} ({answers[0]['text'] if answers else ''}) {after}"
        paragraphs.append(
            {"context": context, "qas": [{"id": f"q{number}", "question": "w9", "answers": answers}]}
        )
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return path
