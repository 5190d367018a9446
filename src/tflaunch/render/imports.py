"""What a script imports that an image without any dependencies would lack."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tflaunch.render.script import python_files, statements_in
from tflaunch.render.wheel import TEMPLATE

# The image's modules whose names are not those of a locked package.
ALSO_IN_IMAGE = ("absl", "google", "grpc", "markdown_it", "pip", "pkg_resources", "pynvml", "tflaunch", "yaml")


def missing_imports(root: Path, command: Sequence[str]) -> list[str]:
    """Follows the project's own modules. An import in a function, `try` or `if` may never run, so it doesn't count."""
    locked = re.findall(r"(?m)^([\w.-]+)==", (TEMPLATE / "cpu.lock").read_text())
    files = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in python_files(root)}
    known = {*sys.stdlib_module_names, *ALSO_IN_IMAGE, *(name.replace("-", "_") for name in locked)}
    own = {part for module in files for part in module.split(".")}
    start = command[1] if command[0] == "-m" and command[1:] else command[0].removesuffix(".py").replace("/", ".")
    names = [start]
    for name in names:
        for path in (path for module, path in files.items() if f".{module}".endswith(f".{name}")):
            names += [new for new in _imported(root, path) if new not in names and new.partition(".")[0] not in known]
    return sorted({name.partition(".")[0] for name in names[1:]} - own)


def _imported(root: Path, path: Path) -> Iterator[str]:
    for node in statements_in(root / path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = [*path.parts[: -node.level], *filter(None, [node.module])]
            yield from filter(None, [".".join(parts)])
            yield from (".".join([*parts, alias.name]) for alias in node.names)
