"""Hooks in Python itself, for the code that it runs and the files, folders and variables that it reads."""

from __future__ import annotations

import atexit
import contextlib
import functools
import glob
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from tflaunch.inside.compat.autograph import unconverted
from tflaunch.inside.imports import hide_own_frames
from tflaunch.inside.job import Job
from tflaunch.inside.ownership import Author, author_of_frame
from tflaunch.inside.watch import readers
from tflaunch.inside.watch.process import Process
from tflaunch.inside.watch.trial_files import TrialFiles
from tflaunch.inside.watch.watcher import Watcher
from tflaunch.protocol.errors import SpecError

NO_FOLDER = -1
# They list folders to find modules, or for a pattern that is noted itself.
OTHER_LISTERS = ("importlib", "_frozen_importlib", "zipimport", "pkgutil", "glob")
PASSING_ON_VARIABLES = ("os", "collections.abc", "_collections_abc", "tensorflow.python.autograph.impl.api")


class _Watching:
    watcher: Watcher | None = None


def watcher_of(job: Job) -> Watcher:
    """For a job with checkpoints."""
    if not (watcher := job.state(_Watching).watcher):
        job.fail(SpecError(f"cannot write to {job.plan.fingerprint_log}", "let the job's user write to checkpoint.dir"))
    return watcher


def watch(job: Job) -> None:
    logs = [path for path in (job.plan.fingerprint_log, job.plan.trial_log) if path]
    try:
        trial = TrialFiles(job, Path(job.plan.trial_log).parent) if job.plan.trial_log else None
        watcher = Watcher(logs, job.state(Process), job.plan.progress_dir, trial)
        job.state(Process).take_name(job, watcher.header)
    except OSError:  # A process that outlives its job finds the logs removed.
        return
    job.state(_Watching).watcher = watcher
    watcher.note_open_files()
    atexit.register(watcher.note_open_files)
    sys.addaudithook(_audit_hook(watcher))
    _watch_variables(watcher)
    _watch_lookups(watcher)
    readers.watch(job, watcher)


def _audit_hook(watcher: Watcher) -> Callable[[str, tuple[Any, ...]], None]:
    trial = watcher.trial

    def on_open(frame: FrameType, path: Any, _: object, flags: int) -> None:
        if isinstance(path, int):
            return
        path, is_reading = _absolute(path), flags & os.O_ACCMODE == os.O_RDONLY
        if not (is_reading and path in watcher.seen) or (trial and path in trial.written):
            author = _caller(frame)
            if flags & os.O_APPEND and trial and path in trial.written:
                trial.before_appending(path)
            if not (is_reading and author is Author.TFLAUNCH):
                watcher.opened(path, flags, author is Author.PROJECT)
            if flags & os.O_TRUNC and author is not Author.TFLAUNCH:
                watcher.replaces(path, in_place=True)

    def on_listing(frame: FrameType, path: Any) -> None:
        if not isinstance(path, int) and (author := _caller(frame, OTHER_LISTERS)) is not Author.TFLAUNCH:
            folder = _absolute(path or ".")
            if author is Author.PROJECT or folder not in map(os.path.abspath, sys.path):
                watcher.listed(os.path.join(glob.escape(folder), "*"), author is Author.PROJECT)

    def on_pattern(frame: FrameType, pattern: Any, folder: Any = None) -> None:
        if (author := _caller(frame, ("importlib",))) is not Author.TFLAUNCH:
            whole = os.path.join(glob.escape(_absolute(folder or ".")), os.fsdecode(pattern))
            watcher.listed(os.path.normpath(whole), author is Author.PROJECT)

    def on_change(_: FrameType, *arguments: Any) -> None:
        """The arguments are paths, and then their folders."""
        for path in arguments[: len(arguments) // 2] if arguments[-1] == NO_FOLDER else ():
            watcher.wrote(_absolute(path))
            watcher.replaces(_absolute(path), in_place=False)

    def on_command(frame: FrameType, words: Any) -> None:
        if _caller(frame) is Author.PROJECT:
            watcher.command([*map(os.fsdecode, words if isinstance(words, (list, tuple)) else [words])])

    def on_connection(frame: FrameType, _: object, address: object) -> None:
        if isinstance(address, tuple) and _caller(frame) is not Author.TFLAUNCH:
            watcher.read_unseen()

    handlers: dict[str, Callable[..., object]] = {
        "exec": lambda _, code: watcher.ran(code.co_filename),
        # Only a compiled extension comes with its file.
        "import": lambda _, __, file, *rest: watcher.ran(file) if file else None,
        "open": on_open,
        "os.listdir": on_listing,
        "os.scandir": on_listing,
        "glob.glob/2": lambda frame, pattern, _, folder, __: on_pattern(frame, pattern, folder),
        "pathlib.Path.glob": lambda frame, folder, pattern: on_pattern(frame, pattern, folder),
        "pathlib.Path.rglob": lambda frame, folder, pattern: on_pattern(frame, f"**/{pattern}", folder),
        "os.mkdir": lambda _, path, *rest: None if os.path.exists(path) else watcher.wrote(_absolute(path)),
        "os.rename": on_change,
        "os.remove": on_change,
        "sqlite3.connect": lambda _, path: watcher.update(_absolute(_database_file(path))),
        "socket.connect": on_connection,
        "subprocess.Popen": lambda frame, _, words, *rest: on_command(frame, words),
        "os.system": on_command,
    }
    if sys.version_info < (3, 10):
        handlers["glob.glob"] = lambda frame, pattern, _: on_pattern(frame, pattern)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers and not (trial and trial.is_busy):
            # Raised from here, an error would fail the script's own call, which has the better one.
            try:
                handlers[event](sys._getframe().f_back, *arguments)
            except Exception:
                return

    return hook


def _caller(frame: FrameType | None, as_tflaunch: tuple[str, ...] = ()) -> Author:
    """Who has called on Python's standard library. What it does in the modules `as_tflaunch` is passed over."""
    while frame and (author := author_of_frame(frame)) is Author.PYTHON:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        is_globbing = module.startswith("pathlib") and function.endswith("glob") and "glob" in as_tflaunch
        if module.startswith(as_tflaunch) or is_globbing:
            return Author.TFLAUNCH
        frame = frame.f_back
    return author if frame else Author.PYTHON


def _watch_variables(watcher: Watcher) -> None:
    kind: Any = type(os.environ)
    get = kind.__getitem__

    @functools.wraps(get)
    def noting(environ: object, name: Any) -> object:
        frame = sys._getframe().f_back
        while frame and (
            frame.f_globals.get("__name__") in PASSING_ON_VARIABLES or "expandvars" in frame.f_code.co_name
        ):
            frame = frame.f_back
        if frame and author_of_frame(frame) is Author.PROJECT and isinstance(name, (str, bytes)):
            watcher.variable(os.fsdecode(name))
        try:
            return get(environ, name)
        except KeyError as error:
            hide_own_frames(error)
            raise

    unconverted(noting)
    kind.__getitem__ = noting


def _watch_lookups(watcher: Watcher) -> None:
    """`exists` and its like raise no event. All of them come to `os.stat`."""
    look_up = os.stat
    # By the script's line, the last thing that it has found there.
    found_at: dict[object, str] = {}

    def note(frame: FrameType | None, path: Any, exists: bool) -> None:
        while frame and author_of_frame(frame) is Author.PYTHON:
            frame = None if "importlib" in frame.f_globals.get("__name__", "") else frame.f_back
        if not frame or author_of_frame(frame) is not Author.PROJECT or isinstance(path, int):
            return
        line, path = (frame.f_code, frame.f_lineno), _absolute(path)
        if exists:
            found_at[line] = path
            watcher.found(path)
        else:
            watcher.read(path)
            if line in found_at:
                watcher.passed_over.add(watcher.project.name_of(found_at[line]))

    def noting(path: Any, **options: Any) -> os.stat_result:
        try:
            status = look_up(path, **options)
        except Exception as error:
            if isinstance(error, FileNotFoundError) and options.get("dir_fd") is None:
                with contextlib.suppress(OSError):
                    note(sys._getframe().f_back, path, exists=False)
            error.__traceback__ = None
            raise
        with contextlib.suppress(OSError):
            note(sys._getframe().f_back, path, exists=True)
        return status

    unconverted(noting)
    stand_in: Any = functools.update_wrapper(_LikeBuiltIn(noting), look_up)
    stand_in.__module__ = "os"
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        functions.add(stand_in)
    os.stat = stand_in


class _LikeBuiltIn(functools.partial):  # type: ignore[type-arg]
    """It becomes no method where a class holds it, as pathlib's does up to Python 3.10, and is pickled by name."""

    def __get__(self, *_: object) -> object:
        return self

    def __reduce__(self) -> str:
        return "stat"


def _database_file(name: Any) -> str:
    text = os.fsdecode(name)
    return text[len("file:") :].partition("?")[0] if text.startswith("file:") else text


def _absolute(path: Any) -> str:
    text = os.fsdecode(path)
    return os.path.normpath(text if text.startswith("/") else f"{os.getcwd()}/{text}")
