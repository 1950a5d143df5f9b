import json

import numpy as np
import pytest

from bert_recipe.data import order
from bert_recipe.data.labelled.questions import Answer, Question, read_questions
from bert_recipe.tasks.answer_scores import best_threshold, score_answers
from bert_recipe.tasks.metrics import class_metrics, correlations, entities, entity_metrics


def question(key, *answers):
    return Question(key, "?", "", tuple(Answer(text, None) for text in answers))


def test_two_classes():
    # 3 true positives, 1 false positive, 2 false negatives and 4 true negatives.
    gold, predicted = np.array([1] * 3 + [0] + [1] * 2 + [0] * 4), np.array([1] * 4 + [0] * 6)
    assert class_metrics(gold, predicted) == pytest.approx(
        {
            "accuracy": 0.7,
            "precision": 3 / 4,
            "recall": 3 / 5,
            "f1": 6 / 9,
            "macro_f1": (6 / 9 + 8 / 11) / 2,
            "mcc": (3 * 4 - 1 * 2) / (4 * 5 * 5 * 6) ** 0.5,
        }
    )
    assert class_metrics(gold, predicted, positive=0)["f1"] == pytest.approx(8 / 11)


def test_matthews_coefficient_is_the_correlation_of_one_hot_labels():
    rng = np.random.default_rng(0)
    gold = rng.integers(4, size=200)
    predicted = np.where(rng.random(200) < 0.5, gold, rng.integers(3, size=200))
    x, y = (np.eye(4)[ids] - np.eye(4)[ids].mean(0) for ids in (gold, predicted))
    expected = (x * y).sum() / np.sqrt((x * x).sum() * (y * y).sum())
    assert class_metrics(gold, predicted)["mcc"] == pytest.approx(expected)


def test_correlations_with_ties():
    values = correlations(np.array([1.0, 2, 2, 7]), np.array([0.0, 1, 3, 4]))
    assert values == pytest.approx({"pearson": 12 / 220**0.5, "spearman": 4.5 / 22.5**0.5})


def test_a_constant_prediction_scores_zero():
    assert class_metrics(np.array([0, 1]), np.array([0, 0]))["mcc"] == 0
    assert correlations(np.array([0.0, 1]), np.array([2.0, 2])) == {"pearson": 0, "spearman": 0}


@pytest.mark.parametrize(
    "tags",
    [
        "B-X I-X B-X O B-Y-Z B-X",
        "I-X I-X B-X O I-Y-Z I-X",
        "B-X E-X S-X O S-Y-Z S-X",
        "B-X L-X U-X O U-Y-Z U-X",
        "I-X E-X E-X O E-Y-Z E-X",
        "B-X E-X W-X O W-Y-Z W-X",
        "b-X i-X b-X O b-Y-Z b-X",
        "X_B X_I X_B O Y-Z_B X_B",
    ],
)
def test_all_schemes_give_the_same_entities(tags):
    assert entities(tags.split()) == [("X", 0, 1), ("X", 2, 2), ("Y-Z", 4, 4), ("X", 5, 5)]


def random_tags(letters, seed):
    """Most of these break their scheme's rules, as a model's predictions may."""
    tags = ["O", *(f"{letter}-{kind}" for letter in letters for kind in "XY")]
    numbers = order.hash_of(np.arange(3000), seed) % len(tags)
    return [[tags[number] for number in row] for row in numbers.reshape(-1, 10)]


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("BI", [0.2193877551, 0.2178318136, 0.2186070158]),
        *((letters, [0.3388255175, 0.3304491141, 0.3345848978]) for letters in ("BIES", "BMES", "BILU")),
    ],
)
def test_scores_are_those_of_seqeval(letters, expected):
    """The figures are seqeval 1.2.2's, in its default mode. That knows only the letters of IOBES."""
    scores = entity_metrics(random_tags(letters, 0), random_tags(letters, 1))
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected, abs=1e-9)


def test_tags_without_types_or_without_prefixes():
    assert entities(["B", "I", "B", "O", "I"]) == [("", 0, 1), ("", 2, 2), ("", 4, 4)]
    assert entities(["LOC", "LOC", "ORG", "O"]) == [("LOC", 0, 1), ("ORG", 2, 2)]


def test_an_entity_needs_its_type_and_both_ends_and_stops_with_its_sentence():
    gold = [["B-X", "I-X", "B-Y"], ["I-Y", "B-X"]]
    predicted = [["B-X", "O", "B-Y"], ["B-Y", "O"]]
    assert entity_metrics(gold, predicted) == pytest.approx(
        {"precision": 2 / 3, "recall": 2 / 4, "f1": 4 / 7, "f1_X": 0, "f1_Y": 1}
    )


def test_answers_are_scored_by_their_best_reference():
    questions = [question("1", "no", "The U.S. Navy"), question("2", "red red rose"), question("3", "x")]
    scores = score_answers(questions, {"1": "a us  navy!", "2": "red tulip"})
    assert scores == pytest.approx({"exact_match": 100 / 3, "f1": 100 * (1 + 0.4) / 3})


def test_version_2_and_its_best_threshold():
    questions = [question("1", "x"), question("2"), question("3", "y z"), question("4"), question("5")]
    spans = {"1": "x", "2": "x", "3": "y", "4": "x", "5": "x"}
    scores = score_answers(questions, spans | {"2": ""}, version_2=True)
    assert scores["exact_match"] == pytest.approx(40)
    assert scores["has_answer_f1"] == pytest.approx(100 * 5 / 6)
    assert scores["no_answer_f1"] == pytest.approx(100 / 3)
    # No threshold parts 3 from 4, so answering 3 costs more than it gains.
    best = best_threshold(questions, spans, {"1": -3, "2": 5, "3": 1, "4": 1, "5": 2})
    assert best == pytest.approx({"best_f1": 80, "best_f1_threshold": -1})


def test_published_predictions_get_their_published_scores(shared):
    folder = shared / "data/squad"
    answers = json.loads((folder / "predictions-dev-v1.1-bert-ensemble.json").read_text())
    scores = score_answers(read_questions(str(folder / "dev-v1.1-rebuilt.json")), answers)
    assert scores == pytest.approx({"exact_match": 86.206, "f1": 92.196}, abs=5e-4)
