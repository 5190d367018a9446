"""A process, told apart from any later one that gets its pid."""

from __future__ import annotations

import contextlib
import functools
import os

from msgspec import Struct


class Process(Struct, frozen=True, array_like=True):
    pid: int
    # In clock ticks since the machine started.
    started: int
    # The boot and the PID namespace in which those two numbers hold.
    scope: str

    def is_alive(self) -> bool:
        found = look_up(self.pid)
        return found is not None and found.process == self

    def send(self, number: int) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError, PermissionError):  # It may have just ended, or be sudo.
                os.kill(self.pid, number)


class Status(Struct, frozen=True):
    process: Process
    parent: int
    session: int


def look_up(pid: int) -> Status | None:
    """None if it has ended, even if its parent has not collected its status yet."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
        fields = stat.read().rpartition(b")")[2].split()
        # A process whose first thread has ended looks dead while its other threads run on.
        if fields[0] not in b"ZX" or int(fields[17]) > 1:
            return Status(Process(pid, int(fields[19]), _scope()), int(fields[1]), int(fields[3]))
    return None


def this_process() -> Process:
    found = look_up(os.getpid())
    return found.process if found else Process(os.getpid(), 0, "")


@functools.cache
def _scope() -> str:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
