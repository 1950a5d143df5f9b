import numpy as np
import pytest

from tests import processes
from tests.point_to_point import ranks
from tests.point_to_point.cases import FLOATS, INTEGERS, PIPELINES


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return ranks.launch("three_ranks", 3, tmp_path_factory.mktemp("ranks"), check=False)


@pytest.fixture(scope="module")
def findings(launched):
    return launched[1]


@pytest.mark.parametrize("case", PIPELINES, ids=lambda case: "-".join(map(str, case)))
def test_split_layers_give_the_loss_and_gradients_of_one_process(findings, case):
    is_ring = case[0] == "ring"
    owners = [0, 1, 2, 0] if is_ring else [0, 1, 2]
    for calls in zip(*(rank["pipelines"][str(case)] for rank in findings), strict=True):
        whole = calls[0]["whole"]
        losses = [whole["loss"], 0, 0] if is_ring else [0, 0, whole["loss"]]
        assert [call["split"]["loss"] for call in calls] == pytest.approx(losses, rel=1e-6)
        for layer, owner in enumerate(owners):
            assert np.any(whole["gradients"][layer])
            actual = calls[owner]["split"]["gradients"][layer]
            np.testing.assert_allclose(actual, whole["gradients"][layer], rtol=1e-6)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_type_shape_and_bits_are_kept(findings, dtype):
    received = findings[2]["carried"][dtype]
    assert [entry[:2] for entry in received] == [[dtype, [20, 30]], [dtype, []], [dtype, [0, 3]]]
    assert received == findings[0]["carried"][dtype]


def test_float16_and_its_gradient_travel_as_two_bytes_a_value(findings):
    assert findings[0]["wire"] == findings[1]["wire"] == [[2000, 2000], "float16"]


def test_gradients_find_their_tensors_in_any_order(findings):
    assert findings[0]["independent"] == {"0": 2, "1": 3}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("itself", "cannot send to itself"),
        ("no such rank", "There is no rank 3: this job's ranks are 0 to 2"),
        ("negative rank", "There is no rank -1"),
        ("tensor as rank", "Python integer"),
        ("string", "not string"),
        ("shape as like", "must hold TensorSpecs"),
        ("second init", "initialised already"),
        ("undeclared pair", "in place of hvd.init(), call bert_recipe.distributed.init()"),
        ("both send", "matching calls"),
        ("both receive", "matching calls"),
        ("type", "receive tensors (bfloat16)"),
        ("shape", "receive tensors (float16[3])"),
        ("length", "receive tensors (float16, float16)"),
        ("in a function", "send tensors (float16[2])"),
    ],
)
def test_a_mistake_is_explained_on_both_ranks(findings, mistake, message):
    for rank in findings[:2]:
        assert "UserError: " in rank["mistakes"][mistake]
        assert message in rank["mistakes"][mistake]


def test_a_sender_does_not_wait_for_gradients_that_will_never_come(findings):
    assert "rank 1 called recv without `after`" in findings[0]["mistakes"]["no anchor"]
    assert findings[1]["mistakes"]["no anchor"] is None


def test_an_unmatched_call_ends_the_job(launched):
    job, _ = launched
    assert job.returncode != 0
    assert "rank 0 has waited 2 s to send tensors (float32[]), and rank 1 has made no" in job.stdout


def test_one_process_is_told_what_to_call():
    from bert_recipe import distributed
    from bert_recipe.errors import UserError

    with pytest.raises(UserError, match=r"\(0, 1\) is not a pair of two of this job's ranks, 0 to 0"):
        distributed.init([(0, 1)])
    assert distributed.init().size == 1
    with pytest.raises(UserError, match=r"horovodrun, and call bert_recipe.distributed.init\(\)"):
        distributed.send(1.0, 1)


def test_the_package_imports_without_tensorflow():
    job = processes.run("-c", "import sys, bert_recipe.distributed; print('tensorflow' in sys.modules)")
    assert job.stdout.strip() == "False"
