"""Reads the walkthroughs of a page and runs them. docs/development.md describes how a page marks them."""

import re
import shutil
import signal
import subprocess
from dataclasses import dataclass, field
from os import killpg
from pathlib import Path

from tests.support import ON_SOME_CPUS, ROOT, TIMEOUT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
COMMENT_OR_BLOCK = re.compile(r"^<!-- (\w+): (.*?) -->$|^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# Also when the tests themselves run in a container.
AS_ON_A_HOST = {"TFLAUNCH_GRANTED": "all"}
FILE_NAME = re.compile(r"# ([\w./-]*\.\w+|Dockerfile)\n")


@dataclass
class File:
    name: str
    text: str


@dataclass
class Command:
    line: str
    # None where the page does not show the command.
    shown: list[str] | None = None
    varying: tuple[str, ...] = ()


@dataclass
class Walkthrough:
    page: Path
    host: str | None
    marks: list[str]
    steps: list[File | Command] = field(default_factory=list)


def walkthroughs(page):
    found, varying = [], ()
    for match in COMMENT_OR_BLOCK.finditer(page.read_text()):
        directive, value, language, block = match.groups()
        if directive == "guide":
            host, *marks = value.split(", ")
            found.append(Walkthrough(page, None if host == "cpu" else host, marks))
        elif directive == "varies":
            varying = tuple(value.split(", "))
        elif directive == "run":
            found[-1].steps.append(Command(value))
        elif directive == "table":
            continue
        elif directive:
            raise ValueError(f"{page.name}: unknown comment {directive}")
        elif language == "console":
            assert found, f"{page.name}: a console block needs a <!-- guide: HOST --> above it"
            found[-1].steps += _commands(block, varying)
            varying = ()
        elif found and (named := FILE_NAME.match(block)):
            found[-1].steps.append(File(named[1], block))
    return found


def _commands(block, varying):
    before, *sessions = re.split(r"^\$ ", block, flags=re.MULTILINE)
    assert not before, f"output without a command: {before}"
    for session in sessions:
        line, output = re.split(r"(?<!\\)\n", session, maxsplit=1)
        yield Command(line, output.splitlines(), varying)


def matches(command, output):
    """Whether `output` is what the page shows. Runs of spaces count as one, as a table's columns move."""
    varying = [rf"(?<!\w){re.escape(text)}(?!\w)" for text in sorted(command.varying, key=len, reverse=True)]

    def pattern(line):
        if line == "...":
            return r"(?:.*\n)*"
        return ".+".join(map(re.escape, re.split("|".join(["…", *varying]), line))) + r"\n"

    expected = "".join(pattern(" ".join(line.split())) for line in command.shown)
    lines = [line for line in output.splitlines() if not ON_SOME_CPUS.search(line)]
    return bool(re.fullmatch(expected, "".join(" ".join(line.split()) + "\n" for line in lines)))


def follow(walkthrough, machine):
    """Types the steps into one shell. Gives each command with its exit status and its output."""
    for name in ("train.py", "requirements.txt"):
        shutil.copy(ROOT / "app" / name, machine.dir)
    # A command that names app/ is meant to be run in the clone.
    if any(isinstance(step, Command) and " app/" in step.line for step in walkthrough.steps):
        (machine.dir / "app").symlink_to(ROOT / "app")
    script = ["status=0"]
    for number, step in enumerate(walkthrough.steps):
        kept = machine.root / f"step-{number}"
        if isinstance(step, File):
            kept.write_text(step.text)
            script.append(f"install -D -m 644 {kept} {step.name}")
        else:
            script.append(f"(exit $status); {{ {step.line}\n}} > {kept} 2>&1; status=$?; echo $status > {kept}.status")
    options = {"env": AS_ON_A_HOST, "stdin": subprocess.DEVNULL, "start_new_session": True}
    shell = machine.spawn("bash", "-c", "\n".join(script), **options)
    try:
        assert shell.communicate(timeout=2 * TIMEOUT) == ("", "")
    except subprocess.TimeoutExpired:
        killpg(shell.pid, signal.SIGKILL)
        raise
    for number, step in enumerate(walkthrough.steps):
        if isinstance(step, Command):
            kept = machine.root / f"step-{number}"
            # The tests' own container may have a small /dev/shm, which gets a warning.
            output = re.sub(r"^tflaunch: .*/dev/shm.*\n", "", kept.read_text(), flags=re.MULTILINE)
            yield step, int(kept.with_suffix(".status").read_text()), output
