"""Which of a project's scripts, modules or commands trains."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

USUAL_SCRIPTS = ("train.py", "main.py", "src/train.py", "src/main.py")
NOT_SEARCHED = ("tests", "test", "docs", "build", "node_modules", "site-packages")
DEEPEST = 4


def find_command(root: Path, commands: Mapping[str, str]) -> list[str] | None:
    """The words for `deploy.command`. `commands` are those that installing the project provides."""
    return next(_candidates(root, commands), None)


def _candidates(root: Path, commands: Mapping[str, str]) -> Iterator[list[str]]:
    usual = [path for path in map(Path, USUAL_SCRIPTS) if (root / path).is_file() and not only_defines(root / path)]
    # `uv init` leaves a main.py that imports nothing.
    yield from (_command_for(root, p) for p in usual if p.stem == "train" or b"import" in (root / p).read_bytes())
    yield from ([name] for name in commands if "train" in name)
    yield from ([name] for name, function in commands.items() if "train" in function)
    files = sorted(python_files(root), key=lambda path: (len(path.parts), path))
    named = sorted((path for path in files if path.stem.startswith("train")), key=lambda path: path.stem != "train")
    yield from (_command_for(root, path) for path in named if _runs(root / path))
    yield from ([name] for name in commands if len(commands) == 1)
    training = [path for path in files if re.search(rb"\.fit\(|GradientTape", (root / path).read_bytes())]
    # scikit-learn's scalers have a `fit` too.
    training.sort(key=lambda path: not re.search(rb"keras|tensorflow", (root / path).read_bytes()))
    mains = [path for path in files if path.stem in ("__main__", "main", "run") and path not in usual]
    yield from (_command_for(root, path) for path in (*training, *mains) if _runs(root / path))
    yield from ([str(path)] for path in usual if not named and not training)


def python_files(root: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        here = Path(parent).relative_to(root)
        if "pyvenv.cfg" in names or len(here.parts) > DEEPEST:
            folders.clear()
            continue
        folders[:] = [name for name in folders if "." not in name and name not in NOT_SEARCHED]
        yield from (here / name for name in names if name.endswith(".py") and (root / here / name).is_file())


def statements_in(path: Path) -> list[ast.stmt]:
    try:
        return ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):
        return []


def _runs(path: Path) -> bool:
    """Running a module that only defines things would end well, with nothing trained."""
    statements = statements_in(path)
    defined = [node for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    if not defined and path.stem == "train":
        return True
    trainers = [node.name for node in defined if re.search(r"\.fit\(|GradientTape", ast.unparse(node))]
    starts = "|".join(
        [
            r"__main__|\.fit\(|GradientTape|\b(main|train(?!_test_split)\w*|run)\(",
            *(rf"\b{name}\(" for name in trainers),
        ]
    )
    return any(re.search(starts, ast.unparse(node)) for node in statements if node not in defined)


def only_defines(path: Path) -> bool:
    """For a file that its name speaks for, any loop or any use of its own functions counts as running."""
    statements = statements_in(path)
    own = {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    acts = [node for node in statements if isinstance(node, ast.Expr | ast.If | ast.With | ast.Try)]
    used = {node.id for act in acts for node in ast.walk(act) if isinstance(node, ast.Name)}
    loops = any(isinstance(node, ast.For | ast.While) for node in statements)
    return bool(own) and not (own & used or loops or _runs(path))


def _imported_by(path: Path) -> set[str]:
    """The first part of each name, which is empty for a relative import."""
    nodes = [node for statement in statements_in(path) for node in ast.walk(statement)]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def _has_any(folder: Path, modules: set[str]) -> bool:
    return any((folder / f"{name}.py").is_file() or any(python_files(folder / name)) for name in modules if name)


def _command_for(root: Path, path: Path) -> list[str]:
    """A script can import what is beside it. A module can import relatively, and from the project's folder."""
    parts, imported = path.with_suffix("").parts, _imported_by(root / path)
    src_on_path = parts[0] == "src" and not (root / "src/__init__.py").exists()
    beside = _has_any(root / path.parent, imported - {path.parent.name, path.stem})
    in_package = (root / path.with_name("__init__.py")).exists()
    if src_on_path and len(parts) == 2:
        as_module = "" in imported or _has_any(root, imported)
    else:
        as_module = "" in imported or (not beside and (src_on_path or in_package or _has_any(root, imported)))
        parts = parts[1:] if src_on_path and "src" not in imported else parts
    if len(parts) == 1 or not as_module or not all(map(str.isidentifier, parts)):
        return [str(path)]
    return ["-m", ".".join(parts).removesuffix(".__main__")]
