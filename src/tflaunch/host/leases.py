"""Leases on cards, with no server.

A job has one file in the lease folder, which names its cards by UUID. The lease lives while that file is locked, so
the kernel frees it however the job ends. A lock on the folder makes "look, choose, take" one step.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import signal
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from tflaunch.host.model import Lease
from tflaunch.protocol.files import lock

DEFAULT_DIR = "/run/lock/tflaunch"
SUFFIX = ".lease"
MAX_LEASE_BYTES = 1 << 16
# The folder is locked for milliseconds. Longer means that its holder was stopped.
LOCK_PATIENCE_S = 20.0
# A waiting job writes its file at every look. One that has not for this long was stopped, and must not stop the line.
WAITER_SILENCE_S = 60.0
# Clear of the standard streams, which may be closed, and of the numbers that shell scripts redirect.
FIRST_DESCRIPTOR = 113


class FolderLocked(OSError):
    pass


def lease_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("TFLAUNCH_LEASE_DIR") or DEFAULT_DIR)


def inherited_tokens(environ: Mapping[str, str]) -> list[str]:
    """The leases of the runs that this one is nested in."""
    return [token for token in environ.get("TFLAUNCH_LEASE", "").split(",") if token.isalnum()]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and keep other jobs from choosing cards. Raises OSError if it is unusable."""
    if not folder.is_dir():
        _make_for_everyone(folder)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    # Ctrl-Z has to wait until the lock is given back.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
    try:
        if not lock(descriptor, patience_s=LOCK_PATIENCE_S):
            raise FolderLocked(errno.EBUSY, "another job, perhaps a stopped one, keeps it locked")
        yield
    finally:
        os.close(descriptor)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _make_for_everyone(folder: Path) -> None:
    # Open to all from its first moment, and not sticky, so that any user's job can sweep up a dead job's file.
    umask = os.umask(0o022)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        os.umask(0)
        folder.mkdir(exist_ok=True)
    finally:
        os.umask(umask)


def live_leases(folder: Path, *, sweep: bool = False) -> tuple[Lease, ...]:
    """The leases of living jobs, oldest first. `sweep` removes dead jobs' files, and needs the folder's lock."""
    try:
        paths = [entry.path for entry in os.scandir(folder) if entry.name.endswith(SUFFIX)]
    except OSError:
        return ()
    leases = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if not lock(descriptor, shared=True):
                    lease = msgspec.json.decode(os.read(descriptor, MAX_LEASE_BYTES), type=Lease)
                    if not lease.waiting or time.time() - os.fstat(descriptor).st_mtime < WAITER_SILENCE_S:
                        leases.append(lease)
                elif sweep:
                    os.unlink(path)
            finally:
                os.close(descriptor)
    return tuple(sorted(leases, key=lambda lease: (lease.since, lease.token)))


class HeldLease:
    """This job's lease file. It stays locked across `exec`, for as long as any process has it open."""

    def __init__(self, folder: Path, token: str) -> None:
        self.token = token
        self._path = folder / f"{token}{SUFFIX}"
        with self._path.open("xb") as file:
            os.fchmod(file.fileno(), 0o644)
            fcntl.flock(file, fcntl.LOCK_EX)
            # Unlike Python's own descriptors, this copy is inherited.
            self.descriptor = fcntl.fcntl(file, fcntl.F_DUPFD, FIRST_DESCRIPTOR)

    def write(self, lease: Lease) -> None:
        data = msgspec.json.encode(lease)
        if os.pwrite(self.descriptor, data, 0) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.ftruncate(self.descriptor, len(data))

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        os.close(self.descriptor)
