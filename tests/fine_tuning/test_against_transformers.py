"""Fine-tuned models from `transformers` behave here as they do there."""

import json

import numpy as np
import pytest

from tests.fine_tuning import toy
from tests.synthetic import MODEL

pytestmark = pytest.mark.torch

SENTENCES = [
    "Ingrid Halvorsen left Equinor for the United Nations in New York .",
    "The Norwegian team met McDonnell-Douglas engineers near Saint-Étienne on Tuesday .",
]


def save_random_model(folder, kind, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, kind)(transformers.BertConfig(**MODEL, initializer_range=0.3, **settings))
    model.save_pretrained(folder)
    toy.model_flags(folder.parent)
    (folder.parent / "vocab.txt").rename(folder / "vocab.txt")
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def test_a_classifier_gives_the_same_probabilities_for_pairs(tmp_path):
    labels = ["so-so", "good", "bad"]
    model, tokenizer = save_random_model(
        tmp_path / "model", "BertForSequenceClassification", id2label=dict(enumerate(labels))
    )
    rows = [(a, b, label) for (a, label), (b, _) in zip(toy.reviews(9, 0), toy.reviews(9, 1), strict=True)]
    table = toy.write_csv(tmp_path / "pairs.csv", rows, ["a", "b", "label"])
    flags = {"eval_file": table, "predict_file": table, "text_column": "a,b"}
    toy.run("classify", **flags, init_checkpoint=tmp_path / "model", output_dir=tmp_path)

    first, second, gold = map(list, zip(*rows, strict=True))
    inputs = tokenizer(first, second, padding=True, return_tensors="pt")
    theirs = model(**inputs, labels=inputs.input_ids.new_tensor(list(map(labels.index, gold))))
    np.testing.assert_allclose(
        np.loadtxt(tmp_path / "test_results.tsv"), theirs.logits.softmax(-1), atol=1e-5
    )
    assert toy.results(tmp_path)["eval_loss"] == pytest.approx(float(theirs.loss), abs=1e-5)


def test_a_reader_gives_the_same_logits_for_its_answers(tmp_path):
    model, tokenizer = save_random_model(tmp_path / "model", "BertForQuestionAnswering")
    words = toy.FILLERS[:12]
    questions = tmp_path / "dev.jsonl"
    questions.write_text(json.dumps({"id": "q", "question": "w9 w8", "context": " ".join(words)}))
    toy.run(
        "squad",
        predict_file=questions,
        max_query_length=4,
        init_checkpoint=tmp_path / "model",
        output_dir=tmp_path,
    )

    theirs = model(**tokenizer("w9 w8", " ".join(words), return_tensors="pt"))
    starts, ends = (logits[0, 4:-1].numpy() for logits in (theirs.start_logits, theirs.end_logits))
    spans = sorted(((starts[i] + ends[j], i, j) for j in range(12) for i in range(j + 1)), reverse=True)[:20]
    ours = json.loads((tmp_path / "nbest_predictions.json").read_text())["q"]
    assert [span["text"] for span in ours] == [" ".join(words[i : j + 1]) for _, i, j in spans]
    assert [span["start_logit"] for span in ours] == pytest.approx([starts[i] for _, i, _ in spans], abs=1e-4)


@pytest.mark.hub
def test_a_published_tagger_gives_the_same_tags(tmp_path):
    import transformers

    name = "dslim/bert-base-NER"
    words = tmp_path / "words.txt"
    words.write_text("\n\n".join(sentence.replace(" ", "\n") for sentence in SENTENCES))
    toy.run("ner", init_checkpoint=name, predict_file=words, max_seq_length=64, output_dir=tmp_path)

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name).requires_grad_(False)
    expected = []
    for sentence in map(str.split, SENTENCES):
        inputs = tokenizer(sentence, is_split_into_words=True, return_tensors="pt")
        ids = model(**inputs).logits[0].argmax(-1).tolist()
        for number, word in enumerate(sentence):
            expected.append([word, model.config.id2label[ids[inputs.word_ids().index(number)]]])
    assert [row for row in toy.tsv(tmp_path / "test_predictions.tsv") if row != [""]] == expected
    assert {"B-PER", "I-PER", "B-ORG", "B-LOC", "B-MISC"} <= {tag for _, tag in expected}
