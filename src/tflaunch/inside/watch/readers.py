"""Noting the files that TensorFlow and other compiled libraries are given."""

from __future__ import annotations

import contextlib
import functools
import glob
import inspect
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Callable

from tflaunch.inside.compat.autograph import unconverted
from tflaunch.inside.compat.readers import NEW_DATASET, READERS, Reader
from tflaunch.inside.imports import hide_own_frames
from tflaunch.inside.job import Job
from tflaunch.inside.watch.watcher import Watcher

Note = Callable[[Callable[..., object], "tuple[Any, ...]", "dict[str, Any]"], None]


def watch(job: Job, watcher: Watcher) -> None:
    """Each is wrapped as its module is imported, and so before the library's public API takes it from there."""
    for reader in READERS:
        job.imports.after(reader.module, _wrap, reader, functools.partial(_note_call, watcher, reader))
    job.imports.after(NEW_DATASET.module, _wrap, NEW_DATASET, functools.partial(_note_dataset, watcher))


def _wrap(reader: Reader, note: Note, module: ModuleType) -> None:
    kind, _, name = reader.name.rpartition(".")
    owner = getattr(module, kind, None) if kind else module
    if not (original := getattr(owner, name, None)):
        return

    @functools.wraps(original)
    def noting(*args: Any, **kwargs: Any) -> object:
        with contextlib.suppress(Exception):  # The library has the better error for a wrong call.
            note(original, args, kwargs)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    unconverted(noting)
    setattr(owner, name, noting)


def _note_call(
    watcher: Watcher, reader: Reader, function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    def argument(at: int, default: object = None) -> Any:
        return args[at] if at < len(args) else kwargs.get(list(inspect.signature(function).parameters)[at], default)

    does = reader.does if reader.mode_at is None else argument(reader.mode_at) or reader.does
    for text in _texts(argument(reader.path_at)):
        if "://" in text:
            if does == "list" or does[0] == "r":
                watcher.read_unseen()
            continue
        path = os.path.abspath(text)
        if does == "list":
            watcher.listed((glob.escape(path) if reader.ending else path) + reader.ending)
        elif does[0] in "wx" or (does == "mkdir" and not os.path.exists(path)):
            watcher.wrote(path + reader.ending)
            for ending in reader.replaces if does[0] == "w" and does != "w-" else ():
                watcher.replaces(path + ending, in_place=True)
        elif does[0] == "a" or "+" in does:
            watcher.update(path)
        elif does != "mkdir":
            _read_any(watcher, path + reader.ending)


def _read_any(watcher: Watcher, path: str) -> None:
    if path not in watcher.seen and os.path.isdir(path):
        watcher.read_matching(os.path.join(glob.escape(path), "**", "*"))
    elif glob.has_magic(path) and not os.path.exists(path):
        watcher.read_matching(path)
    else:
        watcher.read(path)


def _note_dataset(watcher: Watcher, _: object, args: tuple[Any, ...], __: object) -> None:
    from tflaunch.inside.watch import datasets

    if reading := datasets.of_new_stage(args[0]):
        for path in reading.paths:
            _read_any(watcher, path)
        if not reading.is_complete:
            watcher.read_unseen()


def _texts(value: Any) -> Iterator[str]:
    value = value.numpy() if hasattr(value, "numpy") else value
    if isinstance(value, (str, bytes, os.PathLike)):
        yield os.fsdecode(value)
    elif isinstance(value, (list, tuple)) or hasattr(value, "flat"):
        for item in getattr(value, "flat", value):
            yield from _texts(item)
