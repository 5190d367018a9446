"""Paths from the spec, and writing a file atomically."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def expand_path(path: str, base: str | Path = "") -> str:
    """The absolute path for one that a user wrote, with `~` expanded. A relative one starts at `base`."""
    return os.path.abspath(os.path.join(base, os.path.expanduser(path)))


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
