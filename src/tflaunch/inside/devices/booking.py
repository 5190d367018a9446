"""Booking `memory.limit` for each process that opens a GPU.

The job's lease covers one process on each GPU. Any other has the launcher write a lease for it.
"""

from __future__ import annotations

import json
import socket
import subprocess
import time

from tflaunch.inside.devices.launcher import ask_launcher
from tflaunch.inside.job import Job
from tflaunch.protocol.errors import TryLater

PAUSE_S = 1.0


class _Booked:
    def __init__(self) -> None:
        # By UUID. The kernel closes a socket however the process ends, which gives the room back.
        self.sockets: dict[str, socket.socket] = {}


def book(job: Job, wanted_mib: dict[str, int]) -> None:
    """All of these GPUs or none, so that two waiting processes do not each hold what the other needs."""
    booked, plan = job.state(_Booked).sockets, job.plan
    if not (wanted := {uuid: mib for uuid, mib in wanted_mib.items() if plan.booking and uuid not in booked}):
        return
    deadline = time.monotonic() + plan.wait_s
    while isinstance(taken := _take(job, wanted), str):
        cause = f"memory.limit is for each process, and there is no room for one more: {taken}"
        if time.monotonic() >= deadline:
            job.fail(TryLater(cause, "start fewer processes, lower memory.limit, or queue with `gpus: {wait: 30m}`"))
        job.notice(f"waiting up to {plan.wait_s:g}s: {cause}", "booking")
        time.sleep(PAUSE_S)
    booked.update(taken)


def _take(job: Job, wanted: dict[str, int]) -> dict[str, socket.socket] | str:
    """What to keep open, or why there is no room."""
    taken = {uuid: seat for uuid in wanted if (seat := _take_seat(f"{job.plan.booking}-{uuid}"))}
    if not (rest := {uuid: mib for uuid, mib in wanted.items() if uuid not in taken}):
        return taken
    # The launcher sends the lease's open files here. They stay open, unread, for as long as this end does.
    ours, theirs = socket.socketpair()
    try:
        with theirs:
            refusal = ask_launcher(job, "tflaunch.launch.booking", json.dumps(rest), stdin=theirs.fileno())
    except (OSError, subprocess.SubprocessError):
        job.notice("warning: only one process's memory.limit is booked, so other jobs may take this one's room")
        refusal = ""
    for each in (ours, *taken.values()) if refusal else ():
        each.close()
    return refusal or {**taken, **dict.fromkeys(rest, ours)}


def _take_seat(name: str) -> socket.socket | None:
    """Only one process at a time can bind an abstract address."""
    seat = socket.socket(socket.AF_UNIX)
    try:
        seat.bind(f"\0tflaunch-{name}")
    except OSError:
        seat.close()
        return None
    return seat
