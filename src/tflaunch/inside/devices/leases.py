"""Passing the job's leases to its children, so that a GPU stays reserved while any of them lives."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from types import ModuleType

from tflaunch.inside.job import Job
from tflaunch.protocol.lease_files import open_leases


def pass_to_children(job: Job) -> None:
    # subprocess, multiprocessing and joblib all start programs through this module, and close every other descriptor.
    job.imports.after("_posixsubprocess", _patch_fork_exec)
    job.imports.after("subprocess", _patch_subprocess)
    job.imports.after("multiprocessing.forkserver", _patch_fork_server)


def _patch_fork_exec(module: ModuleType) -> None:
    vars(module)["fork_exec"] = functools.partial(_fork_exec, module.fork_exec)


def _patch_subprocess(subprocess: ModuleType) -> None:
    import _posixsubprocess

    # Python 3.11 keeps a reference of its own, and 3.13 can close descriptors through posix_spawn instead.
    vars(subprocess).update(_fork_exec=_posixsubprocess.fork_exec, _HAVE_POSIX_SPAWN_CLOSEFROM=False)


def _patch_fork_server(forkserver: ModuleType) -> None:
    vars(forkserver)["main"] = functools.partial(_serve_forks, forkserver.main)


def _serve_forks(serve: Callable[..., None], *args: object, **kwargs: object) -> None:
    """The server outlives its last client by as long as its modules take to unload, and must not hold a GPU then."""
    try:
        serve(*args, **kwargs)
    finally:
        for descriptor in open_leases():
            os.close(descriptor)


def _fork_exec(
    original: Callable[..., int],
    words: Sequence[str | bytes] | None,
    executables: object,
    close_others: bool,
    kept: tuple[int, ...],
    *rest: object,
) -> int:
    if not _is_resource_tracker(words or ()):
        kept = tuple(sorted({*kept, *open_leases()}))
    return original(words, executables, close_others, kept, *rest)


def _is_resource_tracker(words: Sequence[str | bytes]) -> bool:
    """It uses no GPU and outlives the job by a moment, in which the next job would find the GPU taken."""
    return any(b".resource_tracker import main" in os.fsencode(word) for word in words)
