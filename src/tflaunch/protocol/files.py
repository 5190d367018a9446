"""Paths from the spec, locking a file, and writing a file atomically."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def expand_path(path: str, base: str | Path = "") -> str:
    """The absolute path for one that a user wrote, with `~` expanded. A relative one starts at `base`."""
    return os.path.abspath(os.path.join(base, os.path.expanduser(path)))


def lock(descriptor: int, *, shared: bool = False, patience_s: float = 0.0) -> bool:
    """Lock an open file or folder until it is closed. False if another process still holds it after `patience_s`."""
    deadline, pause = time.monotonic() + patience_s, 0.002
    while True:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
        time.sleep(pause)
        pause = min(2 * pause, 0.1)


def take_folder(path: Path) -> bool:
    """Lock it until this process and its forks have ended. A job that was just killed takes a moment to let go."""
    try:
        return lock(os.open(path, os.O_RDONLY), patience_s=3.0)
    except OSError:  # Some network file systems cannot lock a folder, yet work.
        return True


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once the block ends, and is discarded if the block fails."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
