"""A job's fingerprint: the log of what a run has read, and what has changed since. docs/formats.md describes it."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Tuple

from tflaunch.reuse import inputs
from tflaunch.reuse.inputs import Project
from tflaunch.reuse.packages import package_state

# A kind, a name and a state.
Entry = Tuple[str, str, Any]
DATA, CODE, LISTING, PACKAGE = "data", "code", "listing", "package"
# A variable as one process started with it, and as the launcher passed it on.
VARIABLE, INHERITED = "variable", "inherited"
WROTE, OPAQUE = "wrote", "opaque"
# Kinds of change that are no entries: to a part of the header, and a log that is gone.
GIVEN, NO_LOG = "given", "no log"
INPUTS = (DATA, CODE, LISTING, PACKAGE, VARIABLE, INHERITED)
_DESCRIBED = {
    NO_LOG: "the folder, which has lost its run-*.fingerprint file",
    PACKAGE: "the package {}",
    VARIABLE: "the variable {}",
    INHERITED: "the variable {}",
}
_GIVEN = {"python": "the Python environment", "PYTHONPATH": "PYTHONPATH"}

_OWN_NAME = re.compile(
    r"\.?fit-\d+\.ckpt.*|run-\d+-\d+\.fingerprint|\.run-\d+|\.writers|set-aside(-\w+)?|seed\.\d+.*|sweep-\w{8}|(trial|worker)-\d+"
    r"|\.?(run\.json|report\.html|sweep\.(json|html)|results\.(csv|json)).*"
)


class Change(NamedTuple):
    kind: str
    name: str

    @property
    def is_data(self) -> bool:
        return self.kind in (DATA, LISTING, NO_LOG)

    def __str__(self) -> str:
        if self.kind == GIVEN:
            return _GIVEN.get(self.name, f"the spec's {self.name}" if "." in self.name else f"the {self.name}")
        return _DESCRIBED.get(self.kind, "{}").format(self.name)


class Header(NamedTuple):
    """The first line of a log, which the launcher writes."""

    folder: str
    root: str
    salt: str
    # Salted hashes of the command, and of the spec's keys that change results.
    given: Mapping[str, str]
    # The folders that tflaunch itself writes to.
    outputs: Sequence[str] = ()
    # The rest is for checkpoints: which job this is a run of, and how many came before it in the folder.
    job: str = ""
    program: str = ""
    order: int = 0
    seed: int = 0
    starts_python: bool = True
    submission: str = ""
    is_restart: bool = False
    # Whether --fresh applies to it.
    is_fresh: bool = False

    @property
    def project(self) -> Project:
        return Project(self.folder, self.root)


class Log:
    """The file only grows, and any process of the run may add to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: list[Entry] = []
        with path.open("rb") as file:
            fields = json.loads(file.readline())
            self._position = file.tell()
        self.header = Header(**{name: fields[name] for name in Header._fields if name in fields})

    @classmethod
    def create(cls, path: Path, header: Header, entries: Iterable[Entry] = ()) -> Log:
        path.write_bytes(json.dumps(header._asdict()).encode() + b"\n" + encode(entries))
        return cls(path)

    @classmethod
    def open(cls, path: Path) -> Log | None:
        """With all of its entries. None if it is missing or damaged."""
        try:
            log = cls(path)
            log.read_more()
        except (OSError, ValueError, TypeError):
            return None
        return log

    def read_more(self) -> list[Entry]:
        with self.path.open("rb") as file:
            file.seek(self._position)
            text = file.read().rpartition(b"\n")[0]
        self._position += len(text)
        added = []
        for line in text.splitlines():
            with contextlib.suppress(ValueError):  # A process may be killed as it writes.
                kind, name, state = json.loads(line)
                added.append((kind, name, state))
        self.entries += added
        return added

    def add(self, *entries: Entry) -> None:
        with self.path.open("ab") as file:
            file.write(b"\n" + encode(entries))

    def move_to(self, folder: str) -> None:
        """For a run in another working folder. What lay beside the old one may have been moved or copied with it."""
        old, new = self.header.folder, folder
        while os.path.basename(old) == os.path.basename(new) != "":
            old, new = os.path.dirname(old), os.path.dirname(new)

        def moved(name: str) -> str:
            there = new + name[len(old) :]
            return there if name.startswith(f"{old}/") and os.path.exists(re.sub(r"[^/]*\*.*", "", there)) else name

        self.header = self.header._replace(folder=folder)
        if old != new:
            self.entries = [
                (kind, moved(name), list(map(moved, state)) if kind == LISTING else state)
                for kind, name, state in self.entries
            ]

    def named(self, kind: str) -> list[str]:
        return [name for each, name, _ in self.entries if each == kind]


def is_tflaunchs(path: str, outputs: Iterable[str]) -> bool:
    """Whether tflaunch keeps this in one of those folders. They may hold the user's data too."""
    inside = (path[len(folder) + 1 :] for folder in outputs if path.startswith(f"{folder}/"))
    return any(_OWN_NAME.fullmatch(each.partition("/")[0]) for each in inside)


def encode(entries: Iterable[Entry]) -> bytes:
    return "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()


def entries_for_command(header: Header, words: Iterable[str], environ: Mapping[str, str]) -> Iterator[Entry]:
    """For programs that are not Python, whose reading cannot be watched."""
    for kind, name in inputs.named_in(words):
        if kind == "variable":
            yield from inherited(header, [name], environ)
        elif kind == "output":
            yield WROTE, header.project.name_of(name), False
        elif not name.startswith(("/usr/bin/", "/bin/", "/proc/", "/sys/")) and "/bin/python" not in name:
            is_code = kind == "script" or name.endswith(".py")
            yield CODE if is_code else DATA, header.project.name_of(name), inputs.file_state(name)


def inherited(header: Header, names: Iterable[str], environ: Mapping[str, str]) -> Iterator[Entry]:
    for name in dict.fromkeys(names):
        if not inputs.OF_THE_SCHEDULER.fullmatch(name):
            yield INHERITED, name, variable_state(header, environ.get(name))


def variable_state(header: Header, value: str | None) -> str:
    return inputs.salted(header.salt, value and header.project.portable(value))


class Written:
    """What a job has written. A name that ends in * stands for all that begin with it."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names: set[str] = set()
        self._prefixes: tuple[str, ...] = ()
        self._folders: set[str] = set()
        self.update(names)

    def update(self, names: Iterable[str]) -> None:
        for name in set(names) - self._names:
            self._names.add(name)
            self._prefixes += (name[:-1],) if name.endswith("*") else ()
            while (name := os.path.dirname(name)) not in self._folders:
                self._folders.add(name)

    def __contains__(self, name: str) -> bool:
        return name in self._names or name.startswith(self._prefixes)

    def holds(self, name: str) -> bool:
        """Whether it is written, or is a folder with something written in it."""
        return name in self or name in self._folders


def written_in(entries: Iterable[Entry]) -> Written:
    return Written(name for kind, name, _ in entries if kind == WROTE)


class Present:
    """The job as it is now: what this run has noted so far, and otherwise what is there to be read.

    `variable` gives a variable's state for an entry, or the entry's own where that cannot be known yet.
    """

    def __init__(self, header: Header, search: Sequence[str], variable: Callable[[Entry], object]) -> None:
        self.header = header
        self.written = Written(header.outputs)
        self._outputs = list(map(header.project.path_of, header.outputs))
        self._search = search
        self._variable = variable
        self._states: dict[tuple[object, ...], Any] = {}
        self._noted: set[tuple[object, ...]] = set()

    def note(self, entries: Sequence[Entry]) -> None:
        self.written.update(name for kind, name, _ in entries if kind == WROTE)
        self._states.update((_subject(entry), entry[2]) for entry in entries)
        self._noted.update(map(_subject, entries))

    def given_changes(self, given: Mapping[str, str]) -> list[Change]:
        now = self.header.given
        return [Change(GIVEN, name) for name in {**given, **now} if given.get(name) != now.get(name)]

    def changes(self, entries: Sequence[Entry], until: int | None = None) -> list[Change]:
        """Among the inputs before that place in an earlier run's log."""
        written = written_in(entries)
        changed = (entry for entry in self._inputs(entries, until, written) if self._differs(entry, written))
        return list(dict.fromkeys(Change(kind, name) for kind, name, _ in changed))

    def carried(self, entries: Sequence[Entry], until: int | None = None) -> list[Entry]:
        """What this run has to note besides if it goes on from that earlier one, with the inputs as they are now."""
        marks = [entry for entry in entries if entry[0] in (WROTE, OPAQUE) and _subject(entry) not in self._noted]
        read = self._inputs(entries, until, written_in(entries))
        unread = {_subject(entry): entry for entry in read if _subject(entry) not in self._noted}
        return [*marks, *((entry[0], entry[1], self._state(entry)) for entry in unread.values())]

    def _inputs(self, entries: Sequence[Entry], until: int | None, written: Written) -> list[Entry]:
        """A file that the job wrote counts only as it was read after that, and until this run writes it again."""
        found, later = [], written_in(entries[until:] if until is not None else ())
        for entry in reversed(entries[:until]):
            kind, name, _ = entry
            if kind == WROTE:
                later.update([name])
            elif kind in INPUTS:
                is_output = name in later or (name in written and name in self.written)
                found += [] if is_output and kind in (DATA, CODE) else [entry]
        return found[::-1]

    def _differs(self, entry: Entry, written: Written) -> bool:
        (kind, name, then), now = entry, self._state(entry)
        if kind == LISTING:
            others = (each for each in set(then) ^ set(now) if not (written.holds(each) or self.written.holds(each)))
            return not all(is_tflaunchs(self.header.project.path_of(each), self._outputs) for each in others)
        if kind == PACKAGE:
            return bool(then[1] != now[1])
        if kind not in (DATA, CODE):
            return bool(then != now)
        if then is None:
            is_own = written.holds(name) or self.written.holds(name)
            return not is_own and inputs.has_contents(self.header.project.path_of(name))
        if now is None and name in written:
            return False
        return not inputs.is_same_file(then, now, is_restart=self.header.is_restart)

    def _state(self, entry: Entry) -> Any:
        if (subject := _subject(entry)) not in self._states:
            if entry[0] in (VARIABLE, INHERITED):
                return self._variable(entry)
            self._states[subject] = self._observe(entry)
        return self._states[subject]

    def _observe(self, entry: Entry) -> object:
        (kind, name, then), project = entry, self.header.project
        if kind == LISTING:
            return inputs.listing(project, name)
        if kind == PACKAGE:
            states = (package_state(name, site) for site in [*self._search, project.path_of(then[0])])
            return [then[0], next((each for each in states if each is not None), None)]
        return inputs.file_state(project.path_of(name), by_content=not then or then[2] is not None)


def _subject(entry: Entry) -> tuple[object, ...]:
    kind, name, state = entry
    return (kind, name, state[0]) if kind == VARIABLE else (kind, name)
