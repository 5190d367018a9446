"""Leaving a fit's TensorBoard and CSV logs to the chief, where the workers would write to the same place."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import tensorflow as tf

from tflaunch.inside.cluster.agreeing import agree, is_chief
from tflaunch.inside.job import Job

PATH_ATTRIBUTES = {"TensorBoard": "log_dir", "CSVLogger": "filename"}


@contextlib.contextmanager
def left_to_chief(job: Job, keras: ModuleType, callbacks: object) -> Iterator[None]:
    """Around a shared fit. The other workers' callbacks write to a temporary folder.

    They are not dropped, as a subclass may do more than write.
    """
    writers = [
        (callback, attribute, path)
        for callback in tf.nest.flatten(callbacks)
        for kind, attribute in PATH_ATTRIBUTES.items()
        if isinstance(callback, getattr(keras.callbacks, kind)) and (path := getattr(callback, attribute, None))
    ]
    chiefs = _chiefs_places(job, [_place(path) for _, _, path in writers])
    with contextlib.ExitStack() as stack:
        for callback, attribute, path in writers:
            if not is_chief(job) and _place(path) in chiefs:
                stack.callback(setattr, callback, attribute, path)
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tflaunch-logs-"))
                setattr(callback, attribute, os.path.join(folder, "unused"))
        yield


def _place(path: Any) -> str:
    return str(path) if "://" in str(path) else os.path.realpath(path)


def _chiefs_places(job: Job, own_places: list[str]) -> list[str]:
    """Those that are the same place for this worker. On another machine's disk, it keeps a log of its own."""
    with contextlib.ExitStack() as stack:
        markers = {place: _mark(place, stack) for place in own_places if is_chief(job)}
        chiefs = agree(job, "logs", markers)[0]
        shared = [place for place, marker in chiefs.items() if marker is None or os.path.exists(marker)]
        agree(job, "logs", None)
    return shared


def _mark(place: str, stack: contextlib.ExitStack) -> str | None:
    """A temporary file beside this place, or None where there can be none."""
    with contextlib.suppress(OSError):
        if "://" not in place:
            folder = next(each for each in (Path(place), *Path(place).parents) if each.is_dir())
            return stack.enter_context(tempfile.NamedTemporaryFile(prefix=".tflaunch-", dir=folder)).name
    return None
