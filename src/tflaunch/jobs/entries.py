"""What only a job's owner may read. Each job has a folder with its entry, its progress and, if detached, its log.

What everyone may read is in the job's lease.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from tflaunch.jobs.process import Process

# The ids of the jobs that a process is part of, the outermost first.
JOB_VARIABLE = "TFLAUNCH_JOB"
FOLDER_VARIABLE = "TFLAUNCH_JOBS_DIR"
DAY_S = 86400
KEEP_S, KEEP_WITH_LOG_S = DAY_S, 30 * DAY_S


class Entry(Struct, kw_only=True):
    id: str
    name: str
    # Bytes, as arguments and paths need not be UTF-8.
    command: list[bytes]
    log: bytes | None = None
    process: Process
    # Jobs with another TFLAUNCH_LEASE_DIR stand in another queue.
    lease_dir: bytes
    since: float
    grace: float
    note: str | None = None
    ended: float | None = None
    status: int | None = None

    @property
    def folder(self) -> Path:
        return jobs_folder() / self.id

    @property
    def progress(self) -> Path:
        """The one folder that the job's processes, or its container, write to."""
        return self.folder / "progress"

    def save(self) -> None:
        partial = self.folder / f"entry.{os.getpid()}"
        partial.write_bytes(msgspec.json.encode(self))
        partial.replace(self.folder / "entry.json")

    def mark_stopped(self, grace_s: float | None = None) -> None:
        """A job that was told to stop has not succeeded, even if it ends with 0."""
        with contextlib.suppress(OSError):
            (self.folder / "stopped").write_text(str(grace_s))

    @property
    def granted_grace(self) -> float | None:
        """That of `stop --grace`, which a sweep passes on to its trials."""
        with contextlib.suppress(OSError, ValueError):
            return float((self.folder / "stopped").read_text())
        return None

    @property
    def was_stopped(self) -> bool:
        return os.path.exists(self.folder / "stopped")

    @property
    def last_active(self) -> float:
        """When it ended or, if nothing saw that, when it last wrote to its folder."""
        with contextlib.suppress(OSError):
            return self.ended or max(path.stat().st_mtime for path in (self.folder, *self.progress.iterdir()))
        return self.since


def jobs_folder() -> Path:
    """Not in the home folder, which several machines may share."""
    if named := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.abspath(named))
    scratch = "/var/tmp" if os.access("/var/tmp", os.W_OK) else os.environ.get("TMPDIR", "/tmp")
    return Path(scratch, f"tflaunch-jobs-{os.geteuid()}")


def open_jobs_folder() -> Path:
    """Raises OSError unless the folder is this user's alone. Anyone could have made one of that name."""
    folder = jobs_folder()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o022:
        raise OSError(errno.EPERM, "it is a link, or other users can write to it")
    return folder


def this_lease_dir() -> bytes:
    named = os.environ.get("TFLAUNCH_LEASE_DIR")
    return os.fsencode(os.path.realpath(named)) if named else b""


def own_entries() -> list[Entry]:
    """Oldest first."""
    return [entry for entry in _all_entries() if entry.lease_dir == this_lease_dir()]


def _all_entries() -> list[Entry]:
    entries = []
    with contextlib.suppress(OSError):
        for folder in open_jobs_folder().iterdir():
            with contextlib.suppress(OSError, ValueError):
                entries.append(msgspec.json.decode((folder / "entry.json").read_bytes(), type=Entry))
    return sorted(entries, key=lambda entry: entry.since)


def remove_old_entries() -> None:
    """At most once a day, so that it does not slow the start of a job."""
    stamp, now = jobs_folder() / "cleaned", time.time()
    if stamp.exists() and now - stamp.stat().st_mtime < DAY_S:
        return
    stamp.touch()
    for entry in _all_entries():
        keep_s = KEEP_WITH_LOG_S if (entry.folder / "log").exists() else KEEP_S
        if now - entry.last_active > keep_s and not entry.process.is_alive():
            shutil.rmtree(entry.folder, ignore_errors=True)
