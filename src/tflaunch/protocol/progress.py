"""The files in which a job's processes tell the launcher how training goes. They lie in the plan's `progress_dir`."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from tflaunch.protocol.files import lock
from tflaunch.protocol.messages import mebibytes

# Its first line is a JSON object: `epoch`, `epochs`, `loss`, and the `metrics` of the last whole epoch.
LATEST = "latest.json"
# A JSON line for each event of each fit. It is written only if the launcher has made it, as it does for a report.
FITS = "fits.jsonl"
MAX_FITS_BYTES = 4 << 20
# Says where a loss first was not finite.
DIVERGED = "diverged.txt"
LOSSES = ("loss", "val_loss")
# A JSON line for each test that pytest ran on a GPU.
TESTS = "tests.jsonl"
# A JSON line for each shuffle buffer and cache that the script has made.
BUFFERS = "buffers.jsonl"
# The start of a file's name for each loop that is running. Its process keeps it locked, and rewrites its first line.
PULSE = "pulse-"
# A longer gap between two looks at the clock means that the process was suspended, as by Ctrl-Z.
LONGEST_LAP_S = 2.0


class Buffer(NamedTuple):
    kind: str
    place: str
    elements: int | None
    # In bytes, once it is full.
    size: int | None

    def __str__(self) -> str:
        elements = f" of {self.elements:,} elements" if self.elements else ""
        size = f" (an estimated {mebibytes(self.size)} when full)" if self.size else ""
        return f"the {self.kind}{elements} at {self.place}{size}"


class Pulse(NamedTuple):
    silent_s: float
    # What the loop waits for, if it has stalled.
    stall: str | None


class AwakeClock:
    def __init__(self) -> None:
        self.total = 0.0
        self._last = time.monotonic()

    def lap(self) -> float:
        before, self._last = self._last, time.monotonic()
        seconds = min(self._last - before, LONGEST_LAP_S)
        self.total += seconds
        return seconds


def read_buffers(folder: Path) -> list[Buffer]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return list(dict.fromkeys(Buffer(*json.loads(line)) for line in (folder / BUFFERS).read_text().splitlines()))
    return []


def read_pulses(folder: Path) -> dict[str, tuple[Pulse, int]]:
    """Those of living processes by name, each with the time at which it was written."""
    found = {}
    for path in folder.glob(f"{PULSE}*"):
        with contextlib.suppress(OSError, ValueError, TypeError), path.open("rb") as file:
            if not lock(file.fileno(), shared=True):
                found[path.name] = Pulse(*json.loads(file.readline())), os.fstat(file.fileno()).st_mtime_ns
    return found
