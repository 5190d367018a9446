"""Everyone's jobs from their leases, joined with this user's entries."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from msgspec import Struct

from tflaunch.host.leases import lease_folders, live_leases
from tflaunch.host.model import Host, Lease
from tflaunch.host.processes import descends_from
from tflaunch.host.users import printable, user_name
from tflaunch.jobs.entries import Entry, own_entries
from tflaunch.jobs.own import stem_of
from tflaunch.protocol.errors import UsageError
from tflaunch.protocol.progress import read_pulses
from tflaunch.report.progress import read_diverged, read_latest
from tflaunch.spec.kinds import suggest

LIVE_STATES = ("running", "waiting")


class Job(Struct, frozen=True):
    """Another user's job has only a lease. A job without GPUs, or one that has ended, has only an entry."""

    entry: Entry | None
    lease: Lease | None
    state: str

    @property
    def name(self) -> str:
        if self.entry:
            return self.entry.name
        assert self.lease
        return printable(self.lease.name or f"{stem_of(self.lease.command)}-{self.lease.token[:5]}")


class Row(Struct, kw_only=True):
    """What `jobs --json` prints for a job."""

    name: str
    state: str
    owner: str = ""
    pid: int = 0
    gpus: list[int | str] = []
    uuids: list[str] = []
    memory_mib: int | None = None
    seconds: float = 0.0
    queue_position: int | None = None
    reason: str | None = None
    command: list[str] | None = None
    log: str | None = None
    epoch: int | None = None
    epochs: int | None = None
    loss: float | None = None
    diverged: str | None = None
    status: int | None = None


def all_jobs() -> list[Job]:
    """Those that run, those that wait in the order of the queue, and then those that have ended, the latest last."""
    entries = {entry.id: entry for entry in own_entries()}
    leases: dict[str, Lease] = {}
    for lease in live_leases(lease_folders(os.environ)):
        leases.setdefault(lease.job or lease.token, lease)  # A later one belongs to a run nested in that job.
    # A job that was detached from another keeps that one's lease open.
    inherited = {token for lease in leases.values() for token in lease.within}
    ended = {key for key in leases if key in entries and not entries[key].process.is_alive()}
    leases = {key: lease for key, lease in leases.items() if key not in ended or lease.token not in inherited}
    jobs = [
        Job(entries.pop(key, None), lease, "waiting" if lease.waiting else "running") for key, lease in leases.items()
    ]
    jobs += [Job(entry, None, _state_of(entry)) for entry in entries.values()]

    def order(job: Job) -> tuple[int, float]:
        if job.state in LIVE_STATES:
            return LIVE_STATES.index(job.state), 0
        return len(LIVE_STATES), job.entry.last_active if job.entry else 0

    return sorted(jobs, key=order)


def _state_of(entry: Entry) -> str:
    if entry.ended is None and entry.process.is_alive():
        return "running"
    if entry.was_stopped:
        return "stopped"
    return "ended" if entry.status is None else "failed" if entry.status else "succeeded"


def find_job(name: str, jobs: Sequence[Job]) -> Job:
    """Of this user's jobs with that name, the live one or else the latest. Failing that, anyone's."""
    named = [job for job in jobs if job.name == name]
    if not named:
        names = [job.name for job in jobs]
        fix = suggest(name, names) or "`tflaunch jobs` lists the names; for a job that runs elsewhere, add --on"
        raise UsageError(f"there is no job named {name}", fix)
    return max(reversed(named), key=lambda job: (job.entry is not None, job.state in LIVE_STATES))


def describe(job: Job, jobs: Sequence[Job], host: Host) -> Row:
    row, entry, lease = Row(name=job.name, state=job.state), job.entry, job.lease
    if lease:
        row.owner, row.pid, row.seconds = printable(lease.user), lease.pid, time.time() - lease.since
    if lease and lease.waiting:
        row.queue_position = [each for each in jobs if each.state == "waiting"].index(job) + 1
        row.reason = "\n".join(printable(line.strip(), 300) for line in lease.reason.splitlines()) or None
    elif lease:
        by_uuid: dict[str, int | str] = {gpu.uuid: gpu.label if gpu.is_slice else gpu.index for gpu in host.devices}
        row.uuids = list(map(printable, lease.uuids))
        row.gpus = [by_uuid.get(uuid, uuid[:12]) for uuid in row.uuids]
        row.memory_mib = _memory_mib(lease, [each.lease for each in jobs if each.lease], host)
    if entry:
        end = time.time() if job.state in LIVE_STATES else entry.last_active
        latest = read_latest(entry.progress)
        row.owner, row.pid, row.seconds = row.owner or user_name(os.geteuid()), entry.process.pid, end - entry.since
        row.command, row.log = list(map(os.fsdecode, entry.command)), os.fsdecode(entry.log) if entry.log else None
        row.epoch, row.epochs, row.loss, row.status = latest.epoch, latest.epochs, latest.loss_or_nan, entry.status
        row.diverged = read_diverged(entry.progress)
        stalls = (pulse.stall for pulse, _ in read_pulses(entry.progress).values())
        if job.state == "running" and (stall := next(filter(None, stalls), None)):
            row.state, row.reason = "stalled", stall
        row.reason = row.reason or (entry.note if job.state in LIVE_STATES else None)
    row.seconds = round(max(row.seconds, 0), 1)
    return row


def _memory_mib(lease: Lease, leases: Sequence[Lease], host: Host) -> int | None:
    sizes: list[int | None] = []
    for gpu in (gpu for gpu in host.devices if gpu.uuid in lease.uuids):
        own = [process.memory_mib for process in gpu.processes or () if descends_from(process.pid, lease.pid)]
        is_alone = sum(gpu.uuid in each.uuids and not each.waiting for each in leases) == 1
        if own and None not in own:
            sizes += own
        elif is_alone and gpu.memory_free_mib is not None:
            # The driver does not show the job's processes, as in a container, so this is the rise since it started.
            sizes.append(max(0, gpu.memory_used_mib - lease.foreign_mib.get(gpu.uuid, 0)))
        else:
            sizes.append(None)
    return sum(filter(None, sizes)) if sizes and None not in sizes else None
