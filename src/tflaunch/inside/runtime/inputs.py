"""Listing the code that a sweep's trial runs and the files that it reads, so that the sweep can notice an edit."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from tflaunch.protocol import inputs

# Of each file type, so that a data set's million images don't crowd out the settings. Code has no limit.
MAX_DATA_FILES = 200
NO_FOLDER = -1
# How far a file server's clock may be ahead.
CLOCK_SKEW_S = 5.0
KERNEL_FILES = ("/proc/", "/sys/")
SYSTEM_FILES = ("/etc/", "/usr/", "/run/", "/dev/")
# A `tflaunch run` inside the trial reads these.
OTHER_JOBS_FILES = re.compile(r"(\.lease|/[0-9a-f]{16}/entry\.json)$")
# An installed package stands for all of its files, as an install replaces them together.
TOP_OF_PACKAGE = re.compile(r"-packages/[^/]+(/__init__)?\.py$")
NOT_THE_USERS = (os.path.dirname(os.__file__) + "/", os.path.dirname(os.path.dirname(inputs.__file__)) + "/")


def watch(log: str, checkpoint_dir: str | None) -> None:
    with contextlib.suppress(FileNotFoundError):  # The working folder may have been deleted.
        sys.addaudithook(_Watcher(log, checkpoint_dir))


class _Watcher:
    def __init__(self, log: str, checkpoint_dir: str | None) -> None:
        self._log = log
        self._ignored = (*NOT_THE_USERS, *KERNEL_FILES, *([f"{checkpoint_dir}/"] if checkpoint_dir else []))
        self._seen = {log}
        self._written = {log}
        # Code that has run, or that the trial has written.
        self._code: set[str] = set()
        self._read_by_type: Counter[tuple[str, bool]] = Counter()
        self._started = time.time()
        # Replaced and never changed, as another thread may be reading it.
        self._projects = frozenset([_project_of(os.getcwd())])

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("exec", "import", "open", "os.rename", "os.remove"):
            return
        try:
            if event == "exec":
                self._ran(os.path.abspath(arguments[0].co_filename))
            elif event == "import":
                if arguments[1]:  # Only a compiled extension comes with its file.
                    self._ran(os.path.abspath(arguments[1]))
            elif event == "open" and not isinstance(arguments[0], int):
                self._opened(os.path.abspath(os.fsdecode(arguments[0])), arguments[2])
            elif event != "open" and arguments[-1] == NO_FOLDER:  # The arguments are paths, and then their folders.
                for path in arguments[: len(arguments) // 2]:
                    self._opened(os.path.abspath(os.fsdecode(path)), os.O_WRONLY)
        except Exception:  # Raised from here, it would fail the script's own call.
            return

    def _ran(self, path: str) -> None:
        counts = TOP_OF_PACKAGE.search(path) if inputs.is_installed(path) else not path.startswith(NOT_THE_USERS)
        if counts and path not in self._code:
            self._code.add(path)
            self._seen.add(path)
            inputs.log_input(self._log, path, inputs.fingerprint(path))
            if not inputs.is_installed(path):
                self._projects |= {_project_of(os.path.dirname(path))}

    def _opened(self, path: str, flags: int) -> None:
        if "/__pycache__/" in path or inputs.is_installed(path) or path.startswith(self._ignored):
            return
        if flags & os.O_ACCMODE != os.O_RDONLY:
            if path not in self._written and (path in self._seen or len(self._written) <= MAX_DATA_FILES):
                self._written.add(path)
                inputs.log_input(self._log, path, inputs.WRITTEN)
            if path.endswith(".py"):  # AutoGraph writes modules, runs them and deletes them.
                self._code.add(path)
                self._seen.add(path)
        elif path not in self._seen and not OTHER_JOBS_FILES.search(path):
            self._read(path)

    def _read(self, path: str) -> None:
        top = max((top for top in self._projects if path.startswith(top)), key=len, default="")
        file_type = re.sub(r"\d", "", os.path.splitext(path)[1]), bool(top)  # Shards are numbered there.
        if self._read_by_type[file_type] >= MAX_DATA_FILES or (not top and path.startswith(SYSTEM_FILES)):
            return
        if "/." in os.path.dirname(path)[len(top.rstrip("/")) :]:  # Folders such as .git and .cache belong to tools.
            return
        # A new one is the trial's own output; if it is code, it is listed when it runs. A copy may be dated ahead.
        if not self._started <= os.stat(path).st_mtime <= time.time() + CLOCK_SKEW_S:
            self._read_by_type[file_type] += 1
            self._seen.add(path)
            inputs.log_input(self._log, path, inputs.fingerprint(path))


def _project_of(folder: str) -> str:
    """The Git checkout that the folder is in, or else the folder. It ends with a slash."""
    checkouts = (each for each in (Path(folder), *Path(folder).parents) if os.path.exists(each / ".git"))
    return os.path.join(next(checkouts, folder), "")
