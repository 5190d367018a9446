"""The files of a fit's ModelCheckpoint callbacks.

A script often loads its best model back after `fit`, and the fits of a loop often share one path. So a fit that is
skipped or resumed puts its own file back, or the script would get that of a later fit.
"""

from __future__ import annotations

import functools
import glob
import mmap
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tflaunch.inside import snapshot
from tflaunch.inside.cluster.agreeing import is_chief
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.job import Job
from tflaunch.protocol.files import atomic_write
from tflaunch.protocol.inputs import file_state, is_same_file
from tflaunch.protocol.ledger import MODEL_FILE_PREFIX

# Such as {epoch:02d}.
FIELD = re.compile(r"\{.*?\}")
# One file, Keras 2's weights, and its SavedModel.
ENDINGS = ("", ".index", ".data-*", "/*.pb", "/variables/*", "/assets/*")


class ModelFiles:
    def __init__(self, job: Job, adapter: ModelAdapter, callbacks: Iterable[Any]) -> None:
        self._job = job
        savers = (each for each in callbacks if isinstance(each, adapter.keras.callbacks.ModelCheckpoint))
        self._paths = [os.path.join(os.getcwd(), each.filepath) for each in savers if is_chief(job)]
        self._shared = {path for path in self._paths if self._was_used_before(path)}

    def capture(self, *, finished: bool) -> list[dict[str, object]]:
        """An unfinished fit's file is at risk only from an earlier fit. A finished fit's must be written at once."""
        return [self._capture(path, finished) if finished or path in self._shared else {} for path in self._paths]

    def restore(self, saved: list[dict[str, Any]]) -> None:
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
        read = {name[len(path) :]: functools.partial(_contents_of, name) for name in names}
        return {"contents": {end: snapshot.Later(each) if finished else np.array(each()) for end, each in read.items()}}

    def _was_used_before(self, path: str) -> bool:
        mark = Path(str(self._job.plan.fit_ledger), f"{MODEL_FILE_PREFIX}{zlib.crc32(os.fsencode(path))}")
        try:
            mark.touch(exist_ok=False)
        except OSError:
            return True
        return False


def _contents_of(name: str) -> Any:
    with open(name, "rb") as file:
        return np.frombuffer(
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if os.path.getsize(name) else b"", np.uint8
        )
