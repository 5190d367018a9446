"""A run's record on disk: run.json, report.html and GitHub's step summary."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.files import atomic_write
from tflaunch.report.model import RunRecord

MAX_RECORD_BYTES = 16 << 20
RECORD_FIX = "name the run.json that `tflaunch run --report DIR` wrote"
Record = TypeVar("Record")


def write_record(folder: Path, record: RunRecord, page: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / "run.json") as file:
        file.write(_as_json(record))
    with atomic_write(folder / "report.html") as file:
        file.write(page.encode())


def add_step_summary(markdown: str, environ: Mapping[str, str]) -> None:
    if path := environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "ab") as summary:
            summary.write(markdown.encode())


def read_named_record(path: str, where: str, kind: type[Record]) -> Record:
    """A record, or its folder, that the user has named and may have edited."""
    if os.path.isdir(path):
        path, where = os.path.join(path, "run.json"), f"{where}: run.json"
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_RECORD_BYTES + 1)
        if len(data) > MAX_RECORD_BYTES:
            raise ValueError(f"it is over {MAX_RECORD_BYTES >> 20} MiB")
        document = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Any])
        if isinstance(version := document.get("version"), int) and version > 1:
            raise SpecError(f"{where}: found a record of version {version}; allowed: 1", "upgrade tflaunch")
        return msgspec.convert(document, kind)
    except OSError as error:
        raise SpecError(f"{where}: {error.strerror}", RECORD_FIX) from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{where}: not the record of a run: {error}", RECORD_FIX) from None


def read_record(directory: Path) -> RunRecord | None:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode((directory / "run.json").read_bytes(), type=RunRecord)
    return None


def _as_json(record: RunRecord) -> bytes:
    """Indented, with each list of numbers on one line."""
    indented = msgspec.json.format(msgspec.json.encode(record))
    numbers = rb"\[\n +((?:[-\d.e]+|null)(?:,\n +(?:[-\d.e]+|null))*)\n +\]"
    return re.sub(numbers, lambda found: b"[" + b" ".join(found[1].split()) + b"]", indented) + b"\n"
