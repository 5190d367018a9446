"""What the user asked to run: a script, a module or any command."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from tflaunch.protocol.errors import CommandNotFound, NotExecutable, TflaunchError


class Target(Struct, frozen=True):
    """`arguments` are the words after `tflaunch run`'s options: `train.py …`, `-m MODULE …` or `-- COMMAND …`."""

    arguments: tuple[str, ...]

    @property
    def script(self) -> Path | None:
        """The file that the launcher's interpreter is to run. Without `--`, any other word is a command."""
        if not self.arguments or self.arguments[0] in ("-m", "--", "-"):
            return None
        path = Path(self.arguments[0])
        if path.suffix in (".py", ".pyz", ".pyc") or os.path.exists(path / "__main__.py"):
            return path
        return path if os.path.isfile(path) and not _is_program(path) else None

    @property
    def is_python(self) -> bool:
        return self.script is not None or self.arguments[:1] in (("-m",), ("-",))

    @property
    def command(self) -> list[str]:
        if self.is_python:
            return [sys.executable, *self.arguments]
        return list(self.arguments[self.arguments[:1] == ("--",) :])

    @property
    def description(self) -> str:
        """A name for other users to see. Arguments may hold secrets, so they stay out."""
        words = [word for word in self.arguments if word not in ("-m", "--")]
        return os.path.basename(words[0]) if words else "job"

    def executable(self, environ: Mapping[str, str]) -> str:
        """The program to start, or the error that a shell would give."""
        if self.script and not os.path.exists(self.script):
            raise CommandNotFound(f"{self.script}: no such file")
        name = self.command[0]
        if path := shutil.which(name, path=os.pathsep.join(os.get_exec_path(environ))):
            return path
        if "/" in name and os.path.exists(name):
            raise NotExecutable(f"{name}: not executable")
        raise CommandNotFound(f"{name}: command not found")

    def uses_this_interpreter(self, environ: Mapping[str, str]) -> bool:
        """Whether it will import the launcher's own TensorFlow, as `pytest` in the same environment does."""
        if self.is_python:
            return True
        program = self.executable(environ)
        interpreter = program if self._names_python else _first_line(Path(program)).removeprefix("#!").strip()
        return os.path.basename(interpreter).startswith("python") and (
            os.path.dirname(os.path.abspath(interpreter)) == os.path.dirname(sys.executable)
        )

    def limitation(self, environ: Mapping[str, str]) -> str | None:
        """What to tell the user where only the environment reaches the command."""
        command = self.command
        if self.is_python:
            return None
        if self._names_python:
            flags = command[1 : next((n for n, word in enumerate(command) if n and word[:1] != "-"), len(command))]
            if not any(flag[:2] != "--" and "S" in flag for flag in flags):
                return None
            return "`python -S` gets the cards and growth only: limits and strategies need Python's site hook"
        if "python" in _first_line(Path(self.executable(environ))):
            return None
        return f"{self.description} gets the cards and growth only; limits and strategies reach the Python it starts"

    @property
    def _names_python(self) -> bool:
        return os.path.basename(self.command[0]).startswith("python")


def start_failure(name: str, error: OSError) -> TflaunchError:
    if isinstance(error, FileNotFoundError):
        return CommandNotFound(f"{name}: its interpreter was not found", "check its #! line, and its line endings")
    return NotExecutable(f"{name}: {error.strerror}")


def _first_line(path: Path) -> str:
    """The `#!` line of a script, or the first four bytes of anything else."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        line = file.readline(256)
        return os.fsdecode(line if line.startswith(b"#!") else line[:4])
    return ""


def _is_program(path: Path) -> bool:
    line = _first_line(path)
    return line == "\x7fELF" or (line.startswith("#!") and "python" not in line)
