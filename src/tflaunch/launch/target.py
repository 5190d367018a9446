"""What the user asked to run: a script, a module or any command."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from tflaunch.host.image import this_image
from tflaunch.protocol.errors import CommandNotFound, NotExecutable, TflaunchError
from tflaunch.spec.kinds import suggest

PYTHON_NAME = re.compile(r"(python|pypy)[\d.]*[dmt]?")


class Target(Struct, frozen=True):
    """`arguments` are the words after `tflaunch run`'s options: `train.py …`, `-m MODULE …` or `-- COMMAND …`."""

    arguments: tuple[str, ...]
    # The interpreter that --python names.
    python: str | None = None

    @property
    def script(self) -> Path | None:
        """The file that Python is to run. Without `--`, any other word is a command."""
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
            image = this_image()
            return [self.python or (image.python if image else sys.executable), *self.arguments]
        return list(self.arguments[self.arguments[:1] == ("--",) :])

    @property
    def description(self) -> str:
        """A name for other users to see. Arguments may hold secrets, so they stay out."""
        words = [word for word in self.arguments if word not in ("-m", "--")]
        return os.path.basename(words[0]) if words else "job"

    def executable(self, environ: Mapping[str, str]) -> str:
        """The program to start, or the error that a shell would give."""
        if self.script and not os.path.exists(self.script):
            nearby = map(str, self.script.parent.glob("*.py"))
            raise CommandNotFound(f"{self.script}: no such file", suggest(str(self.script), nearby))
        name = self.command[0]
        if path := find_program(name, environ):
            # Starting it would tell the same, but only after the wait for GPUs, and after --detach has returned.
            interpreter = re.match(r"#![ \t]*([^ \t\n]+)[ \t\n]", _first_line(Path(path)))
            if interpreter and not os.path.exists(interpreter[1]):
                raise start_failure(name, FileNotFoundError())
            return path
        if "/" in name and os.path.exists(name):
            raise NotExecutable(f"{name}: not executable")
        raise CommandNotFound(f"{name}: command not found")

    @property
    def names_python(self) -> bool:
        return bool(PYTHON_NAME.fullmatch(os.path.basename(self.command[0])))

    def interpreter_command(self, environ: Mapping[str, str]) -> list[str] | None:
        """The Python that the command is, or that its #! line names, with the options that change what it imports."""
        line = _first_line(Path(self.executable(environ)))
        words = self.command if self.names_python else re.sub(r"^#!\s*(\S*/env\s+(-S\s*)?)?", "", line).split()
        if not words or not PYTHON_NAME.fullmatch(os.path.basename(words[0])):
            return None
        program = find_program(words[0], environ)
        return [program, *import_options(words[1:])] if program else None


def start_failure(name: str, error: OSError) -> TflaunchError:
    if isinstance(error, FileNotFoundError):
        return CommandNotFound(f"{name}: its interpreter was not found", "check its #! line, and its line endings")
    return NotExecutable(f"{name}: {error.strerror}")


def find_program(name: str, environ: Mapping[str, str]) -> str | None:
    return shutil.which(name, path=os.pathsep.join(os.get_exec_path(environ)))


def import_options(arguments: list[str]) -> list[str]:
    """-E, -I, -s and -S, where they stand among Python's own options."""
    options, words = [], iter(arguments)
    while found := re.fullmatch(r"-(?=\w)([^cmWX]*)(.?)(.*)", next(words, ""), re.DOTALL):
        flags, takes_value, value = found.groups()
        options += [f"-{flag}" for flag in flags if flag in "EIsS"]
        if takes_value in ("c", "m"):
            break
        if takes_value and not value:
            next(words, "")
    return options


def _first_line(path: Path) -> str:
    """The `#!` line of a script, or the first four bytes of anything else."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        line = file.readline(256)
        return os.fsdecode(line if line.startswith(b"#!") else line[:4])
    return ""


def _is_program(path: Path) -> bool:
    line = _first_line(path)
    return line == "\x7fELF" or (line.startswith("#!") and "python" not in line)
