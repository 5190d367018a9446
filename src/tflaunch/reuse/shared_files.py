"""The files that several trials of a sweep write: who wrote each last, and a version for each trial."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from tflaunch.reuse.fingerprint import WROTE, Header, Log

# A log in the sweep's folder, and a folder in each trial's.
WRITERS, KEPT_FILES = ".writers", "files"
LEAST_BYTES_TO_LINK = 1 << 20


class Writers:
    """A trial goes by the name of its folder, and a file by its name in the project."""

    def __init__(self, sweep: Path) -> None:
        self.log = Log(sweep / WRITERS)
        self.project = self.log.header.project
        self.last: dict[str, str] = {}
        self._all: dict[str, set[str]] = {}
        self.catch_up()

    @staticmethod
    def start(sweep: Path, header: Header, *, goes_on: bool) -> None:
        """A file that has changed since the sweep last ran is no trial's."""
        entries = []
        if goes_on and (log := Log.open(sweep / WRITERS)):
            for entry in log.entries:
                with contextlib.suppress(OSError):
                    if os.path.getmtime(header.project.path_of(entry[1])) <= log.path.stat().st_mtime:
                        entries.append(entry)
        Log.create(sweep / WRITERS, header, entries)

    def catch_up(self) -> None:
        for _, name, trial in self.log.read_more():
            self.last[name] = trial
            self._all.setdefault(name, set()).add(trial)

    def take(self, name: str, trial: str, *, in_place: bool) -> None:
        """What is about to be overwritten `in_place` is moved, not copied, as its trial may still be writing to it."""
        if (writer := self.last.get(name)) != trial:
            self.log.add((WROTE, name, trial))
            if writer:
                self._keep(name, writer, shutil.move if in_place else shutil.copy2)
                self._kept(name, trial).unlink(missing_ok=True)

    def take_back(self, name: str, trial: str) -> None:
        """Put that trial's version in its place again, if another has replaced it."""
        path, kept = self.project.path_of(name), self._kept(name, trial)
        if (writer := self.last.get(name, trial)) != trial and kept.is_file():
            self.log.add((WROTE, name, trial))
            self._keep(name, writer, shutil.move)
            (shutil.copy2 if kept.stat().st_nlink > 1 else shutil.move)(str(kept), path)

    def version_of(self, name: str, trial: str) -> str:
        """Where that trial's is, if it has one."""
        return self.project.path_of(name) if self.last.get(name, trial) == trial else str(self._kept(name, trial))

    def is_as_written(self, name: str, trial: str) -> bool:
        path, own = self.project.path_of(name), self.version_of(name, trial)
        return own == path or not _is_output(path) or (os.path.isfile(own) and filecmp.cmp(own, path, shallow=False))

    def conclude(self) -> list[str]:
        """Give the last writers their versions too. Returns the files that several trials have written."""
        shared = (name for name, trials in self._all.items() if len(trials) > 1)
        names = [name for name in shared if self._keep(name, self.last[name], shutil.copy2)]
        self.log.path.touch()
        return names

    def _kept(self, name: str, trial: str) -> Path:
        return self.log.path.with_name(trial).joinpath(KEPT_FILES, *(part for part in name.split("/") if part != ".."))

    def _keep(self, name: str, trial: str, transfer: Callable[[str, str], object]) -> bool:
        path, kept = self.project.path_of(name), self._kept(name, trial)
        if not _is_output(path):
            return False
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.unlink(missing_ok=True)
        transfer(path, str(kept))
        # A cache that each trial writes anew takes its room once.
        if kept.stat().st_size >= LEAST_BYTES_TO_LINK:
            others = (self._kept(name, each) for each in self._all[name] - {trial})
            if twin := next((each for each in others if each.is_file() and filecmp.cmp(each, kept, False)), None):
                with contextlib.suppress(OSError):  # Not every file system has hard links.
                    os.link(twin, f"{kept}.link")
                    os.replace(f"{kept}.link", kept)
        return True


def _is_output(path: str) -> bool:
    """A lock works only while all have the same file."""
    return os.path.isfile(path) and not os.path.islink(path) and not path.lower().endswith(("lock", ".lck"))
