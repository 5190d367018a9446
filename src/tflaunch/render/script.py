"""Which of a project's scripts, modules or commands trains."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

USUAL_SCRIPTS = ("train.py", "main.py", "src/train.py", "src/main.py")
NOT_SEARCHED = ("tests", "test", "docs", "build", "node_modules", "site-packages")
DEEPEST = 4


def find_command(root: Path, commands: Mapping[str, str]) -> list[str] | None:
    """The words for `deploy.command`. `commands` are those that installing the project provides."""
    return next(_candidates(root, commands), None)


def _candidates(root: Path, commands: Mapping[str, str]) -> Iterator[list[str]]:
    usual = [name for name in USUAL_SCRIPTS if (root / name).is_file()]
    # `uv init` leaves a main.py that imports nothing.
    yield from ([name] for name in usual if "train" in name or b"import" in (root / name).read_bytes())
    yield from ([name] for name in commands if "train" in name)
    yield from ([name] for name, function in commands.items() if "train" in function)
    files = sorted(python_files(root), key=lambda path: (len(path.parts), path))
    named = sorted((path for path in files if path.stem.startswith("train")), key=lambda path: path.stem != "train")
    yield from (_command_for(root, path) for path in named if _runs(root / path))
    yield from ([name] for name in commands if len(commands) == 1)
    training = [path for path in files if re.search(rb"\.fit\(|GradientTape", (root / path).read_bytes())]
    # scikit-learn's scalers have a `fit` too.
    training.sort(key=lambda path: not re.search(rb"keras|tensorflow", (root / path).read_bytes()))
    mains = [path for path in files if path.stem in ("__main__", "main", "run") and str(path) not in usual]
    yield from (_command_for(root, path) for path in (*training, *mains) if _runs(root / path))
    yield from ([name] for name in usual)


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
        [r"__main__|\.fit\(|GradientTape|\b(main|train\w*|run)\(", *(rf"\b{name}\(" for name in trainers)]
    )
    return any(re.search(starts, ast.unparse(node)) for node in statements if node not in defined)


def _imports_a_neighbour(path: Path) -> bool:
    imported = re.findall(r"(?m)^(?:import|from) (\w+)", path.read_text(errors="replace"))
    return any(path.with_name(f"{name}.py").is_file() and name != path.parent.name for name in imported)


def _command_for(root: Path, path: Path) -> list[str]:
    """A file in a package runs as a module, which `from . import model` needs, unless it says `import model`."""
    parts = path.with_suffix("").parts
    if parts[0] == "src" and not (root / "src/__init__.py").exists():
        parts = parts[1:]
    elif not (root / path.with_name("__init__.py")).exists():
        return [str(path)]
    if len(parts) == 1 or not all(map(str.isidentifier, parts)) or _imports_a_neighbour(root / path):
        return [str(path)]
    return ["-m", ".".join(parts).removesuffix(".__main__")]
