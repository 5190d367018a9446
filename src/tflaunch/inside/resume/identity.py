"""Telling which checkpoint is this fit's, also when a rerun skips a stage or a fold that it finds done."""

from __future__ import annotations

import enum
import hashlib
import itertools
import linecache
import multiprocessing
import threading
import zlib
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place
from tflaunch.inside.resume import format as checkpoint

SAMPLED_ROWS = 16


class Identity(TypedDict):
    line: int
    source: str
    input: list[list[int]]
    rates: list[str]
    sizes: list[list[int]]


class Aspect(enum.Enum):
    """A way in which a stored fit can differ from this one."""

    CALL = "the line that calls it"
    INPUT = "its input"
    LEARNING_RATE = "its learning rate"


def identify(adapter: ModelAdapter, arguments: dict[str, object]) -> Identity:
    file, _, line = script_place().rpartition(":")
    number = int(line) if line.isdecimal() else 0
    return {
        "line": number,
        "source": linecache.getline(file, number).strip(),
        "input": [_fingerprint(part) for part in tf.nest.flatten([arguments["x"], arguments["y"]]) if _is_array(part)],
        "rates": [f"{float(each.learning_rate):.4g}" for each in adapter.inner_optimizers()],
        "sizes": [list(weight.shape) for weight in adapter.model.weights],
    }


def claim(job: Job, folder: Path, ledger: Path, fit: Identity) -> str:
    """The name of the file to resume from, or of a new one. The ledger notes it, so that no later fit takes it."""
    lane = f"{multiprocessing.current_process().name}/{threading.current_thread().name}"
    # Threads and pools have no order among themselves, so each counts its own fits.
    prefix = "" if lane == "MainProcess/MainThread" else hashlib.sha256(lane.encode()).hexdigest()[:8] + "-"
    names = (f"fit-{prefix}{number}.ckpt" for number in itertools.count())
    unclaimed = (name for name in names if not (ledger / name).exists())
    stored: dict[str, dict[str, Any]] = {}
    for name in unclaimed:
        header = checkpoint.load(job, folder / name, arrays=False)
        if header is None:
            name = _closest(job, folder, stored, fit) or name
            break
        stored[name] = header
        if not _differences(header["fit"], fit) and header["fit"]["sizes"] == fit["sizes"]:
            break
    # Those before it were skipped by the script, and go with the rest when the job succeeds.
    skipped = list(itertools.takewhile(lambda earlier: earlier != name, stored)) if name in stored else []
    try:
        for taken in (name, *skipped):
            (ledger / taken).touch(exist_ok=taken != name)
    except FileExistsError:  # Another process of this job was quicker.
        return claim(job, folder, ledger, fit)
    return name


def _closest(job: Job, folder: Path, stored: dict[str, dict[str, Any]], fit: Identity) -> str | None:
    for order, (name, header) in enumerate(stored.items()):
        differences = _differences(header["fit"], fit)
        if not differences:  # Another model in the same call, which is refused once it is built.
            return name
        if not header["finished"]:
            if order or differences != [Aspect.INPUT]:
                aspects = ", ".join(aspect.value for aspect in differences)
                checkpoint.refuse(job, folder / name, f"it is of an unfinished fit that differs in {aspects}")
            job.notice(f"warning: the input differs from that of {folder / name}; rows held out now may be learnt")
            return name
    if stored:
        job.notice(f"warning: this fit starts afresh: the finished {', '.join(stored)} in {folder} are of others")
    return None


def _differences(saved: Identity, fit: Identity) -> list[Aspect]:
    same = {
        # Either may change alone: the line's number with an edit above it, and its text with more epochs.
        Aspect.CALL: saved["line"] == fit["line"] or saved["source"] == fit["source"],
        Aspect.INPUT: saved["input"] == fit["input"],
        Aspect.LEARNING_RATE: saved["rates"] == fit["rates"],
    }
    return [aspect for aspect, equal in same.items() if not equal]


def _is_array(part: object) -> bool:
    return isinstance(part, tf.Tensor) or (hasattr(part, "__array__") and len(getattr(part, "shape", ())) > 0)


def _fingerprint(array: Any) -> list[int]:
    sample = np.asarray(array[:: max(1, len(array) // SAMPLED_ROWS)])
    # Rounded, as another processor may prepare the same data with other last digits.
    data = (
        np.clip(sample, -6e4, 6e4).astype("float16").tobytes()
        if sample.dtype.kind == "f"
        else repr(sample.tolist()).encode()
    )
    return [len(array), zlib.crc32(data)]
