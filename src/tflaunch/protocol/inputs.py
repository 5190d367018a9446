"""The files that a trial has run or read. Each line of its log is JSON: a path and its fingerprint."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import zlib

# In place of a fingerprint: the trial wrote this file, so it is no input.
WRITTEN = "written"
MAX_COMPARED_BYTES = 4 << 20


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def fingerprint(path: str) -> str | None:
    """None unless it is a regular file. A large or installed one goes by its time, and any other by its content."""
    with contextlib.suppress(OSError, ValueError):
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            return None
        if found.st_size > MAX_COMPARED_BYTES or is_installed(path):
            return f"{found.st_size} bytes at {found.st_mtime_ns}"
        with open(path, "rb") as file:
            return f"{found.st_size} bytes with CRC {zlib.crc32(file.read()):08x}"
    return None


def log_input(log: str, path: str, state: str | None) -> None:
    if state:
        with contextlib.suppress(OSError), open(log, "ab", buffering=0) as file:
            file.write(json.dumps([path, state]).encode() + b"\n")
