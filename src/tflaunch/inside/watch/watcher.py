"""Noting in the job's fingerprint what this process reads and writes. hooks.py and readers.py tell it."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from tflaunch.inside.ownership import Author, author_of, package_of
from tflaunch.inside.watch.process import Process
from tflaunch.inside.watch.trial_files import TrialFiles
from tflaunch.reuse import fingerprint, inputs
from tflaunch.reuse.fingerprint import Entry, Log
from tflaunch.reuse.packages import package_state, split_installed

# Past this, small files go by size and time too, so that a large data set is not read twice.
MOST_BYTES_BY_CONTENT = 256 << 20
# These describe the machine, or are tflaunch's.
NEVER_INPUT = re.compile(r"/(proc|sys|dev(?!/shm/)|run(?!/media/)|var/run)/|/etc/host|.*/(__pycache__|\.git)/")
# Outside the project, what a library reads here is its own settings or cache.
OF_TOOLS = re.compile(r"/(etc|usr|lib\w*)/|.*/\.(?!keras/)")
# Clear of the numbers that scripts redirect.
FIRST_DESCRIPTOR = 100


class Watcher:
    """Paths are absolute. `by_project` says that the project's own code has asked for one, and not a library."""

    def __init__(
        self, logs: Sequence[str], process: Process, progress_dir: str | None, trial: TrialFiles | None
    ) -> None:
        headers = [Log(Path(path)).header for path in logs]
        self.header, self.project, self._process = headers[0], headers[0].project, process
        self.trial = trial
        self._files = [_Appender(path) for path in logs]
        self._outputs = {self.project.path_of(name) for header in headers for name in header.outputs}
        self._progress = f"{progress_dir}/"
        self._folders: dict[tuple[str, bool], bool] = {}
        self._environ = dict(os.environ)
        self._bytes_left = MOST_BYTES_BY_CONTENT
        # The paths that need no further note as they are read.
        self.seen: set[str] = set()
        self._noted: set[tuple[str, str]] = set()
        self._written: set[str] = set()
        # Those opened for reading and writing, with their states. They are input until they change.
        self._updatable: dict[str, inputs.FileState] = {}
        # A file that is written once this is true may be a record of the job's progress, such as a trial's score.
        self.has_trained = False
        self._running_loops = 0
        # The names that the script has found or listed, and those that it has read. Only outside fits, and unwritten.
        self.looked_at: set[str] = set()
        self.read_first: set[str] = set()
        # Those that a line of the script has found, before it looked for another in vain.
        self.passed_over: set[str] = set()

    def add(self, *entries: Entry) -> None:
        self._write(fingerprint.encode(entries))

    def mark(self, entry: Entry) -> None:
        """End the checkpoints' log with this, and make it last. Raises OSError if that fails."""
        self.note_open_files()
        self._files[0].mark(fingerprint.encode([entry]))

    @contextlib.contextmanager
    def in_loop(self) -> Iterator[None]:
        self._running_loops += 1
        try:
            yield
        finally:
            self._running_loops -= 1

    def ran(self, file: str) -> None:
        author = author_of(file)
        if author is Author.PROJECT and (path := os.path.abspath(file)) not in self._written:
            if self._is_new(fingerprint.CODE, path) and (state := inputs.file_state(path)):
                self.add((fingerprint.CODE, self.project.name_of(path), state))
        elif author is Author.PACKAGE and (found := package_of(os.path.abspath(file))):
            site, name = found
            if self._is_new(fingerprint.PACKAGE, name):
                self.add((fingerprint.PACKAGE, name, [self.project.name_of(site), package_state(name, site)]))

    def read(self, path: str, by_project: bool = True) -> None:
        self._check_is_own(path)
        if path in self.seen or not self._counts(path, by_project):
            return
        self.seen.add(path)
        if path.endswith(".py"):
            self.ran(path)
            return
        name, state = self.project.name_of(path), inputs.file_state(path, self._bytes_left > 0)
        if state:
            self._bytes_left -= 0 if state[2] is None else state[0]
            # A data set may have a million files, so this line is made without the general encoder.
            line = f'["{fingerprint.DATA}", {json.dumps(name)}, {str(state).replace("None", "null")}]\n'
            self._write(line.encode())
            if not self._running_loops and path not in self._written:
                self.read_first.add(name)
        elif not os.path.lexists(path):
            self.add((fingerprint.DATA, name, None))

    def update(self, path: str, by_project: bool = True) -> None:
        self._check_is_own(path)
        if path in self._written or not self._counts(path, by_project):
            return
        if (state := inputs.file_state(path)) and state[0]:
            self.read(path)
            self._updatable.setdefault(path, state)
        else:
            self.wrote(path, is_record=True)

    def wrote(self, path: str, is_record: bool = False) -> None:
        if (path in self.seen or path not in self._written) and self._counts(path, by_project=True):
            self.seen.discard(path)
            self._written.add(path)
            self.add((fingerprint.WROTE, self.project.name_of(path), is_record or self.has_trained))

    def replaces(self, path: str, *, in_place: bool) -> None:
        if self.trial and self._counts(path, by_project=False):
            self.trial.before_replacing(path, in_place=in_place)

    def found(self, path: str) -> None:
        if not self._running_loops and path not in self._written:
            self.looked_at.add(self.project.name_of(path))

    def listed(self, pattern: str, by_project: bool = True) -> list[str]:
        """Returns the names that the pattern gives, unless it was noted before."""
        if not (self._counts(pattern, by_project) and self._is_new(fingerprint.LISTING, pattern)):
            return []
        unescaped = pattern.replace(glob.escape(self.project.root), self.project.root, 1)
        relative = self.project.name_of(unescaped) if unescaped.startswith(self.project.root + "/") else pattern
        names = inputs.listing(self.project, relative)
        self.add((fingerprint.LISTING, relative, names))
        if not self._running_loops:
            self.looked_at.update(names)
        return names

    def read_matching(self, pattern: str) -> None:
        for name in self.listed(pattern):
            self.read(self.project.path_of(name))

    def read_unseen(self) -> None:
        """Input that cannot be looked into, such as whatever comes over the network."""
        if self._is_new(fingerprint.OPAQUE, ""):
            self.add((fingerprint.OPAQUE, "", None))

    def variable(self, name: str) -> None:
        if self._is_new(fingerprint.VARIABLE, name) and not inputs.OF_THE_SCHEDULER.fullmatch(name):
            self.add((fingerprint.VARIABLE, name, [self._process.name, self._at_start(name)]))

    def variable_now(self, entry: Entry) -> object:
        """For an earlier run's entry. Another process may be given other values, and answers for those itself."""
        kind, name, then = entry
        if kind == fingerprint.INHERITED:
            return then
        # A pool's worker starts with what its parent has set by then.
        if not then[0] and then[1] == fingerprint.variable_state(self.header, os.environ.get(name)):
            return then
        is_ours = not then[0] or f"{self._process.name}.".startswith(f"{then[0]}.")
        return [then[0], self._at_start(name)] if is_ours or then[0].startswith(f"{self._process.name}.") else then

    def command(self, words: Sequence[str]) -> None:
        """Of a child process."""
        entries = fingerprint.entries_for_command(self.header, words, self._environ)
        for kind, name, state in list(entries):
            if kind == fingerprint.INHERITED:
                self.variable(name)
            elif kind == fingerprint.WROTE:
                self.wrote(self.project.path_of(name))
            elif self._counts(self.project.path_of(name), False) and self._is_new(kind, name):
                self.add((kind, name, state))

    def note_open_files(self) -> None:
        """For the files that compiled code, or the shell, has opened: those that are still open, and updates."""
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                found = os.fstat(descriptor)
                if stat.S_ISREG(found.st_mode) and found.st_nlink and descriptor < FIRST_DESCRIPTOR:
                    path = os.readlink(f"/proc/self/fd/{descriptor}")
                    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                    if path not in self.seen:
                        self.opened(path, os.O_WRONLY if descriptor in (1, 2) else flags, by_project=False)
        if _has_database_driver():
            self.read_unseen()
        for path, state in list(self._updatable.items()):
            if not inputs.is_same_file(state, inputs.file_state(path)):
                del self._updatable[path]
                self.wrote(path, is_record=True)

    def opened(self, path: str, flags: int, by_project: bool) -> None:
        access = flags & os.O_ACCMODE
        if access == os.O_RDONLY:
            self.read(path, by_project)
        elif access == os.O_RDWR and not flags & (os.O_TRUNC | os.O_EXCL):
            self.update(path, by_project)
        else:
            self.wrote(path, is_record=bool(flags & os.O_APPEND))

    def is_own_place(self, path: str) -> bool:
        """Whether this process has written that path, or made a folder that it lies in."""
        whole = Path(self.project.path_of(path))
        folders = (each for each in whole.parents if not f"{self.project.folder}/".startswith(f"{each}/"))
        return any(str(each) in self._written for each in (whole, *folders))

    def has_rewritten(self, name: str) -> bool:
        return self.project.path_of(name) in self._written

    def _check_is_own(self, path: str) -> None:
        if self.trial and path in self.trial.written:
            self.trial.before_reading(path)

    def _write(self, lines: bytes) -> None:
        for file in self._files:
            file.add(lines)

    def _counts(self, path: str, by_project: bool) -> bool:
        folder, _, name = path.rpartition("/")
        if (folder, by_project) not in self._folders:
            self._folders[folder, by_project] = self._holds_input(f"{folder}/", by_project)
        if name.startswith((".", "host", "__pycache__")) or folder in self._outputs:
            return self._holds_input(f"{path}/", by_project)
        return self._folders[folder, by_project] and not name.endswith(".lease")

    def _holds_input(self, folder: str, by_project: bool) -> bool:
        if NEVER_INPUT.match(folder) or split_installed(folder) or folder.startswith(self._progress):
            return False
        if fingerprint.is_tflaunchs(folder, self._outputs):
            return False
        if folder.startswith((f"{sys.prefix}/lib/", f"{sys.base_prefix}/lib/")):
            return False
        return by_project or folder.startswith(f"{self.project.root}/") or not OF_TOOLS.match(folder)

    def _at_start(self, variable: str) -> str:
        return fingerprint.variable_state(self.header, self._environ.get(variable))

    def _is_new(self, kind: str, name: str) -> bool:
        is_new = (kind, name) not in self._noted
        self._noted.add((kind, name))
        return is_new


def _has_database_driver() -> bool:
    """Most connect in compiled code. Python's database API has each of them define `paramstyle`."""
    modules = (each for name, each in list(sys.modules.items()) if "." not in name and name != "sqlite3")
    return any(type(each) is ModuleType and "paramstyle" in vars(each) for each in modules)


class _Appender:
    """Lines are written at once, as the process may be killed. Those that a full disk refuses wait for a mark."""

    def __init__(self, path: str) -> None:
        opened = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR)
        os.close(opened)
        self._refused: list[bytes] = []
        # The latest mark, and the file's size after it.
        self._marked = b"", 0

    def add(self, lines: bytes) -> None:
        try:
            is_written = not self._refused and os.write(self._descriptor, lines) == len(lines)
        except OSError:
            is_written = False
        if not is_written:
            self._refused.append(lines)

    def mark(self, line: bytes) -> None:
        if self._refused or self._marked != (line, os.fstat(self._descriptor).st_size):
            refused = self._refused[:]
            with open(self._descriptor, "ab", closefd=False) as file:
                file.write(b"".join([b"\n" if refused else b"", *refused, line]))
            del self._refused[: len(refused)]
            self._marked = line, os.fstat(self._descriptor).st_size
            os.fdatasync(self._descriptor)
