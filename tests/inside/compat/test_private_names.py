"""Each private name of TensorFlow and Keras exists, and only compat/ touches one."""

import ast
import json
from pathlib import Path

import pytest

from tests.support import ROOT

SOURCES = [path for path in (ROOT / "src/tflaunch/inside").rglob("*.py") if "compat" not in path.parts]
OF_THE_STANDARD_LIBRARY = {"_replace", "_asdict", "_fields", "_field_defaults", "_exit", "_getframe"}
OF_THE_STANDARD_LIBRARY |= {"_posixsubprocess", "_frozen_importlib", "_collections_abc", "_current_frames"}


@pytest.mark.versions(sample=True)
def test_every_declared_name_is_there(cpu):
    finished = cpu.tflaunch("run", Path(__file__).with_name("targets.py"))
    assert finished.returncode == 0, finished.stderr
    problems = json.loads(finished.stdout)
    assert "keras.Model.fit" in problems
    assert list(filter(None, problems.values())) == []


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    in_f_strings = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in (node for node in nodes if node not in in_f_strings):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            names = [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value[1:].isidentifier():
            names = [node.value]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "Target":
            yield ast.unparse(node)
            continue
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            modules = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
            yield from (name for name in modules if name.startswith(("tensorflow.", "keras.", "tf_keras.")))
            continue
        else:
            continue
        underscored = (name for name in names if name.startswith("_") and not name.startswith(("__", "_tflaunch")))
        yield from (name for name in underscored if name not in OF_THE_STANDARD_LIBRARY)


@pytest.mark.parametrize(
    "source", ["model._losses", "getattr(model, '_losses')", "from keras.src import tree", "Target('keras:Model')"]
)
def test_the_search_finds_a_private_name(source):
    assert list(private_names(source))


def test_nothing_outside_compat_touches_one():
    assert [(path.name, name) for path in SOURCES for name in private_names(path.read_text())] == []
