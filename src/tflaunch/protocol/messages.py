"""The lines that tflaunch writes for a person. Standard output belongs to the user's program."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable

from tflaunch.protocol.errors import TflaunchError

TERMINATION_LOG_BYTES = 4096


def say(text: str, stream: int = 2) -> None:
    # A closed or full standard error must not end a job.
    with contextlib.suppress(OSError):
        os.write(stream, f"tflaunch: {text}\n".encode(errors="backslashreplace"))


def debug(text: str) -> None:
    if os.environ.get("TFLAUNCH_DEBUG", "") not in ("", "0"):
        say(f"debug: {text}")


def report_error(error: TflaunchError, stream: int = 2) -> None:
    """Print the error, and leave it as the termination message where this is a Kubernetes pod."""
    say(f"error: {error}", stream)
    path = os.environ.get("TFLAUNCH_TERMINATION_LOG", "/dev/termination-log")
    with contextlib.suppress(OSError), open(path, "r+b") as log:
        log.write(f"tflaunch: {error}".encode(errors="backslashreplace")[:TERMINATION_LOG_BYTES])
        log.truncate()


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(things: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    names = list(map(str, things))
    return separator.join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{round(seconds, 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes, "min"), (rest, "s")] if minutes < 60 else [(minutes // 60, "h"), (minutes % 60, "min")]
    return " ".join(f"{count} {unit}" for count, unit in parts if count)


def mebibytes(size: int) -> str:
    """Of a size in bytes."""
    return f"{size / 2**30:.1f} GiB" if size >= 10 * 2**30 else f"{math.ceil(size / 2**20)} MiB"


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
