"""Listing the code that a sweep's trial runs and the files that it reads, so that the sweep can notice an edit."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from typing import Any

from tflaunch.protocol import inputs

# A data set may have millions. Code has no limit.
MAX_DATA_FILES = 200
NO_FOLDER = -1
# An installed package stands for all of its files, as an install replaces them together.
TOP_OF_PACKAGE = re.compile(r"-packages/[^/]+(/__init__)?\.py$")
NOT_THE_USERS = (os.path.dirname(os.__file__) + "/", os.path.dirname(os.path.dirname(inputs.__file__)) + "/")


def watch(log: str, checkpoint_dir: str | None) -> None:
    with contextlib.suppress(FileNotFoundError):  # The working folder may have been deleted.
        sys.addaudithook(_Watcher(log, checkpoint_dir))


class _Watcher:
    def __init__(self, log: str, checkpoint_dir: str | None) -> None:
        self._log = log
        self._ignored = (*NOT_THE_USERS, *([os.path.join(checkpoint_dir, "")] if checkpoint_dir else []))
        self._seen = {log}
        self._written = {log}
        self._data_files = 0
        self._started = time.time()
        folders = os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0]))
        self._project = tuple(os.path.join(folder, "") for folder in folders)

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("exec", "open", "os.rename", "os.remove"):
            return
        try:
            if event == "exec":
                self._ran(os.path.abspath(arguments[0].co_filename))
            elif event == "open" and not isinstance(arguments[0], int):
                self._opened(os.path.abspath(os.fsdecode(arguments[0])), arguments[2])
            elif event != "open" and arguments[-1] == NO_FOLDER:  # The arguments are paths, and then their folders.
                for path in arguments[: len(arguments) // 2]:
                    self._opened(os.path.abspath(os.fsdecode(path)), os.O_WRONLY)
        except Exception:  # Raised from here, it would fail the script's own call.
            return

    def _ran(self, path: str) -> None:
        counts = TOP_OF_PACKAGE.search(path) if inputs.is_installed(path) else not path.startswith(NOT_THE_USERS)
        if counts and path not in self._seen:
            self._seen.add(path)
            inputs.log_input(self._log, path, inputs.fingerprint(path))

    def _opened(self, path: str, flags: int) -> None:
        if "/__pycache__/" in path or inputs.is_installed(path) or path.startswith(self._ignored):
            return
        # Hidden folders, such as .git and .cache, belong to tools.
        in_project = any(
            path.startswith(top) and "/." not in os.path.dirname(path)[len(top) - 1 :] for top in self._project
        )
        if flags & os.O_ACCMODE != os.O_RDONLY:
            if path not in self._written and (path in self._seen or len(self._written) <= MAX_DATA_FILES):
                self._written.add(path)
                inputs.log_input(self._log, path, inputs.WRITTEN)
            if path.endswith(".py"):  # AutoGraph writes modules, runs them and deletes them.
                self._seen.add(path)
        elif in_project and path not in self._seen and self._data_files < MAX_DATA_FILES and os.path.isfile(path):
            self._data_files += 1
            # A newer one is the trial's own output. If it is code, it is listed when it runs.
            if os.stat(path).st_mtime < self._started:
                self._seen.add(path)
                inputs.log_input(self._log, path, inputs.fingerprint(path))
