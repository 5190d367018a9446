"""Running uv for the job's Python, and the other tools in environments of their own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.markers import default_environment

from tflaunch.protocol.errors import SpecError
from tflaunch.scaffold.build.pins import FILE_NAME, Pins, files_of, read_pins, write_pins
from tflaunch.scaffold.wheel import TEMPLATE

QUESTION = """
import importlib.metadata as m, json, platform
installed = [(d.metadata["Name"], d.version, d.requires or []) for d in m.distributions() if d.metadata["Name"]]
print(json.dumps([platform.python_version(), installed]))
"""


class ToolFailed(SpecError):
    """The cause ends with what the tool printed."""


class Uv:
    """`root` is a copy of the project that the tools may change, and `scratch` an empty folder."""

    def __init__(self, python: str, root: Path, scratch: Path) -> None:
        self.python, self.root, self.scratch = python, root, scratch
        self.variables: dict[str, str] = {}
        self.version, self.installed = json.loads(self.run(python, "-c", QUESTION))
        minor = self.version.rpartition(".")[0]
        self.markers: dict[str, Any] = {**default_environment(), "python_version": minor}
        self.markers |= dict.fromkeys(("python_full_version", "implementation_version"), self.version)

    def run(self, *command: str | Path, fix: str = "") -> str:
        done = subprocess.run(
            command, cwd=self.root, env=os.environ | self.variables, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise ToolFailed(f"{Path(command[0]).name} says:\n{(done.stderr or done.stdout).strip()}", fix)
        return done.stdout

    def tool(self, name: str) -> Path:
        folder = self.scratch / name
        if not folder.exists():
            self.run("uv", "venv", "--no-config", "--no-project", "--python", sys.executable, folder)
            lock = ["--require-hashes", "--requirements", str(TEMPLATE / f"{name}.lock")]
            self.run("uv", "pip", "install", "--no-config", "--python", folder, *lock)
        return folder / "bin" / name

    def listing(self, lines: Sequence[str]) -> str:
        """The path of a new requirements file."""
        with tempfile.NamedTemporaryFile("w", suffix=".txt", dir=self.scratch, delete=False) as file:
            file.writelines(f"{line}\n" for line in lines)
        return file.name

    def compile(self, *arguments: str | Path, prefer: Mapping[str, str] = {}) -> Pins:
        """Resolve, keeping the versions in `prefer` where they fit."""
        write_pins(self.scratch, [{"name": name, "version": version} for name, version in prefer.items()])
        output = self.scratch / FILE_NAME
        # As pip does, take the best version on any index.
        fixed = ["--python", self.python, "--index-strategy", "unsafe-best-match", "--output-file", str(output)]
        self.run("uv", "pip", "compile", *fixed, *arguments)
        pins = read_pins(output.read_text(), self.markers)
        places = (place for pin in pins.values() for place in (pin.get("directory", {}), *files_of(pin)))
        for place in (place for place in places if "path" in place):
            place["path"] = os.path.normpath(self.scratch / place["path"])
        return pins
