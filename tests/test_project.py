"""The docs and the layering stay true."""

import ast
import re

import pytest

from tests import flag_reference
from tests.processes import REPO

LAYERS = ["cli", "tasks", "training", "optim", "model", "data", "distributed"]
PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    for path in (REPO / "bert_recipe").rglob("*.py"):
        layer = path.relative_to(REPO).parts[1].replace("__main__.py", "cli")
        above = LAYERS[: LAYERS.index(layer)] if layer in LAYERS else LAYERS
        for package, *inner in imports(path):
            assert package != "bert_recipe" or not set(inner[:1]) & set(above), f"{path} imports {inner}"
            assert package != "horovod" or layer == "distributed", path
            assert package != "absl" or layer == "cli", path


def test_the_flag_reference_is_current():
    assert flag_reference.PAGE.read_text() == flag_reference.render(), "run: python -m tests.flag_reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("number", [0, 1], ids=["keras", "graph"])
def test_the_optimizer_examples_run(number):
    example = re.findall(r"```python\n(.*?)```", (REPO / "docs/optimizer.md").read_text(), re.DOTALL)[number]
    assert "assert " in example
    exec(example, {})
