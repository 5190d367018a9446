"""The files of a fit's ModelCheckpoint and CSVLogger callbacks.

A script often loads its best model back after `fit`. By then another fit or job may have written to that path, or the
rerun may have a new folder. So a fit that is skipped or resumed puts its own file back.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tflaunch.inside import snapshot
from tflaunch.inside.cluster.agreeing import is_chief
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.job import Job
from tflaunch.inside.watch.hooks import watcher_of
from tflaunch.protocol.files import atomic_write
from tflaunch.reuse.inputs import file_state, has_contents, is_same_file

# Such as {epoch:02d}.
FIELD = re.compile(r"\{.*?\}")
# One file, Keras 2's weights, and its SavedModel.
ENDINGS = ("", ".index", ".data-*", "/*.pb", "/variables/*", "/assets/*")


class ModelFiles:
    def __init__(self, job: Job, adapter: ModelAdapter, callbacks: Sequence[Any]) -> None:
        self._job = job
        savers = (each for each in callbacks if isinstance(each, adapter.keras.callbacks.ModelCheckpoint))
        self._paths = [os.path.join(os.getcwd(), each.filepath) for each in savers if is_chief(job)]
        loggers = (each for each in callbacks if isinstance(each, adapter.keras.callbacks.CSVLogger))
        self._loggers = [each for each in loggers if is_chief(job)]

    def capture(self, *, finished: bool) -> list[dict[str, object]]:
        """A finished fit's must be written at once."""
        logs = (os.path.abspath(each.filename) for each in self._loggers)
        return [self._capture(path, finished) for path in (*self._paths, *logs)]

    def restore(self, saved: list[dict[str, Any]]) -> None:
        # A log that is there may have other fits' rows too, and is open by now.
        for logger, files in zip(self._loggers, saved[len(self._paths) :]):
            if (rows := files.get("contents", {}).get("")) is not None and not has_contents(logger.filename):
                with contextlib.suppress(OSError), open(logger.filename, "ab") as log:
                    log.write(rows.data)
                    logger.append_header = not rows.size
        for path, files in zip(self._paths, saved):
            if not all(is_same_file(then, file_state(name)) for name, then in files.get("states", {}).items()):
                self._job.notice(
                    f"warning: this fit's files at {path} have been changed or removed since; if the script loads "
                    "them, give each fit a path of its own on storage that lasts"
                )
            for ending, contents in files.get("contents", {}).items():
                if ".." not in ending:
                    Path(path + ending).parent.mkdir(parents=True, exist_ok=True)
                    with atomic_write(Path(path + ending)) as file:
                        file.write(contents.data)

    def _capture(self, path: str, finished: bool) -> dict[str, object]:
        pattern = "*".join(map(glob.escape, FIELD.split(path)))
        names = [name for each in ENDINGS for name in glob.glob(pattern + each) if os.path.isfile(name)]
        if FIELD.search(path):  # A file for each epoch is too much to copy.
            return {"states": {os.path.relpath(name): file_state(name) for name in names}}
        trial = watcher_of(self._job).trial
        own = {name[len(path) :]: trial.own_version(name) if trial else name for name in names}
        read = {end: functools.partial(_contents_of, name) for end, name in own.items() if os.path.isfile(name)}
        return {"contents": {end: snapshot.Later(each) if finished else np.array(each()) for end, each in read.items()}}


def _contents_of(name: str) -> Any:
    with open(name, "rb") as file:
        return np.frombuffer(
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if os.path.getsize(name) else b"", np.uint8
        )
