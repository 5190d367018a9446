"""The trials of a sweep share a working folder. None may overwrite another's file, or take it for its own."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place
from tflaunch.protocol.errors import SpecError
from tflaunch.reuse.shared_files import Writers


class TrialFiles:
    """`folder` is this trial's, in the sweep's. Paths are absolute."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._trial, self._writers = job, folder.name, Writers(folder.parent)
        self._thread = threading.local()
        # By this process, each with the size of the writers' log when it was last found to be this trial's.
        self.written: dict[str, int] = {}

    @property
    def is_busy(self) -> bool:
        """What the hooks hear of meanwhile is not the script's doing."""
        return getattr(self._thread, "is_busy", False)

    def before_replacing(self, path: str, *, in_place: bool) -> None:
        self.written[path] = 0
        with self._taking_turn():
            self._writers.take(self._writers.project.name_of(path), self._trial, in_place=in_place)

    def own_version(self, path: str) -> str:
        with self._taking_turn():
            return self._writers.version_of(self._writers.project.name_of(os.path.normpath(path)), self._trial)

    def before_appending(self, path: str) -> None:
        with self._taking_turn():
            self._writers.take_back(self._writers.project.name_of(path), self._trial)

    def before_reading(self, path: str) -> None:
        size = os.path.getsize(self._writers.log.path)
        if self.written[path] == size:
            return
        self.written[path] = size
        name = self._writers.project.name_of(path)
        with self._taking_turn():
            if not self._writers.is_as_written(name, self._trial):
                cause = f"{script_place()}: this trial wrote {name}, and {self._writers.last[name]} has replaced it"
                fix = "give each trial its own path, as in `--output outputs/{trial}`, or add `--parallel 1`"
                self._job.fail(SpecError(cause, fix))

    @contextlib.contextmanager
    def _taking_turn(self) -> Iterator[None]:
        self._thread.is_busy = True
        try:
            with open(self._writers.log.path, "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._writers.catch_up()
                yield
        finally:
            self._thread.is_busy = False
