"""Getting the cards: plan under the lease folder's lock, take the lease, and wait in line if the spec says so."""

from __future__ import annotations

import contextlib
import getpass
import os
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from tflaunch.host import leases
from tflaunch.host.leases import HeldLease
from tflaunch.host.model import Fault, Host, Lease
from tflaunch.host.read import read_host
from tflaunch.host.usable import as_usable_by
from tflaunch.plan.cluster import Cluster
from tflaunch.plan.make import make_plan
from tflaunch.plan.model import Plan
from tflaunch.plan.sharing import Busy, Sharing
from tflaunch.protocol import cuda
from tflaunch.protocol.builds import Build
from tflaunch.protocol.errors import GpuUnavailable, TryLater
from tflaunch.protocol.messages import debug, say
from tflaunch.spec.load import LoadedSpec
from tflaunch.spec.model import Gpus

FIRST_REMINDER_S = 60.0
SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 5.0


class Grant(NamedTuple):
    """The plan, the lease on its cards, and the host as it was when they were chosen."""

    plan: Plan
    lease: HeldLease | None
    host: Host


def host_for(loaded: LoadedSpec, environ: Mapping[str, str], tensorflow: Build | None = None) -> Host:
    """This machine, read as far as the spec needs it. `tensorflow` is the job's, unless that runs in a container."""
    wanted = loaded.spec.gpus or Gpus()
    host = read_host(environ, links=isinstance(wanted.count, int) and wanted.count * loaded.spec.workers.count > 1)
    if not tensorflow or not wanted.count or not host.gpus:
        return host
    host = as_usable_by(tensorflow, host)
    if not host.fault and (problem := cuda.build_problem(tensorflow)):
        return replace(host, fault=Fault("cuda_libraries", problem.cause, problem.fix))
    return host


def with_rivals(host: Host, environ: Mapping[str, str], own: Lease | None = None, *, sweep: bool = False) -> Host:
    """The host with the leases that this job must respect: other holders, and the jobs ahead of it in line."""
    inherited = leases.inherited_tokens(environ)
    live = leases.live_leases(leases.lease_folder(environ), sweep=sweep)
    # A nested run skips the line, which may be waiting for its parent to end.
    nested = any(lease.token in inherited for lease in live)

    def is_rival(lease: Lease) -> bool:
        if lease.waiting:
            return not nested and (not own or (lease.since, lease.token) < (own.since, own.token))
        return lease.token not in inherited

    return replace(host, leases=tuple(filter(is_rival, live)))


def acquire(
    loaded: LoadedSpec,
    environ: Mapping[str, str],
    description: str,
    cluster: Cluster | None = None,
    tensorflow: Build | None = None,
) -> Grant:
    """`description` is what other users see of this job."""
    claim = _Claim(loaded, environ, description, cluster)
    try:
        plan, host = _wait_in_line(claim, tensorflow)
    except BaseException:
        claim.release()
        raise
    if not plan.gpus:
        claim.release()
    for gpu in plan.gpus:
        debug(f"taking GPU {gpu.label} ({gpu.uuid}) for worker {gpu.worker}, booking {gpu.booked_mib} MiB")
    for other in plan.passed_over:
        debug(f"passing over GPU {other.label}: {other.reason}")
    debug(f"lease {claim.held.token} in {claim.folder}" if claim.held else "no lease is held")
    return Grant(plan, claim.held, host)


def _wait_in_line(claim: _Claim, tensorflow: Build | None) -> tuple[Plan, Host]:
    wait, started, next_reminder = claim.wanted.wait, time.monotonic(), 0.0
    waited = 0.0
    while True:
        try:
            host = host_for(claim.loaded, claim.environ, tensorflow)
            return claim.attempt(host, can_wait=waited < wait), host
        except TryLater as busy:
            if not wait:
                raise
            if waited >= wait:
                raise TryLater(f"after {wait:g}s of waiting, {busy.cause}", "try later, or raise gpus.wait") from None
            if waited >= next_reminder:
                say(f"waiting up to {wait - waited:.0f}s: {busy.cause}")
                next_reminder = max(FIRST_REMINDER_S, 2 * waited)
        time.sleep(min(claim.pause, wait - waited))
        waited = time.monotonic() - started


class _Claim:
    def __init__(
        self, loaded: LoadedSpec, environ: Mapping[str, str], description: str, cluster: Cluster | None
    ) -> None:
        self.loaded = loaded
        self.environ = environ
        self.cluster = cluster
        self.wanted = loaded.spec.gpus or Gpus()
        self.folder = leases.lease_folder(environ)
        self.held: HeldLease | None = None
        self.pause = SHORTEST_PAUSE_S
        self.lease = Lease(
            token=os.urandom(8).hex(),
            user=_printable(_user()),
            pid=os.getpid(),
            machine=os.uname().nodename,
            command=_printable(description),
            since=time.time(),
            exclusive=self.wanted.exclusive,
            within=tuple(leases.inherited_tokens(environ)),
        )

    def attempt(self, host: Host, *, can_wait: bool) -> Plan:
        if host.fault or not host.gpus or not self.wanted.count:
            return make_plan(self.loaded, host, self.environ, self.cluster)
        try:
            with leases.locked(self.folder):
                return self._choose(with_rivals(host, self.environ, self.lease, sweep=True), can_wait, self._record)
        except OSError as error:
            needs_lease = self.wanted.exclusive and not self.lease.within
            if isinstance(error, leases.FolderLocked) and (needs_lease or can_wait):
                raise TryLater(
                    f"the lease folder {self.folder} cannot be used: {error.strerror}",
                    f"`fuser {self.folder}` finds that job; let it go on, or end it",
                ) from None
            self.release()
            if needs_lease:
                raise GpuUnavailable(
                    f"`exclusive` needs the lease folder {self.folder}: {error.strerror}",
                    f"run `sudo install -d -m 777 {self.folder}`, or point TFLAUNCH_LEASE_DIR at a folder for all jobs",
                ) from None
            return self._choose(with_rivals(host, self.environ, self.lease), can_wait, lambda: None)

    def _choose(self, host: Host, can_wait: bool, record: Callable[[], None]) -> Plan:
        sharing = Sharing(host.leases)
        try:
            plan = make_plan(self.loaded, host, self.environ, self.cluster, can_wait=can_wait, kept=self.lease.uuids)
        except Busy as busy:
            alternatives = tuple(filter(sharing.is_claimed, busy.others))
            self.lease = replace(self.lease, waiting=True, uuids=busy.wanted, alternatives=alternatives)
            if can_wait:
                record()
            # Those far back in line look less often, so that a long line does not take the machine.
            self.pause = min(SHORTEST_PAUSE_S * (1 + sum(lease.waiting for lease in host.leases)), LONGEST_PAUSE_S)
            raise
        uuids = tuple(gpu.uuid for gpu in plan.gpus)
        self.lease = replace(
            self.lease,
            waiting=False,
            since=time.time(),
            uuids=uuids,
            alternatives=(),
            booked_mib={gpu.uuid: gpu.booked_mib for gpu in plan.gpus if gpu.booked_mib},
            foreign_mib={gpu.uuid: sharing.foreign_mib(gpu) for gpu in host.devices if gpu.uuid in uuids},
        )
        if uuids:
            record()
        return plan

    def _record(self) -> None:
        self.held = self.held or HeldLease(self.folder, self.lease.token)
        self.held.write(self.lease)

    def release(self) -> None:
        if self.held:
            self.held.release()
            self.held = None


def _printable(text: str) -> str:
    """Fit to be shown on other users' terminals."""
    return "".join(character if character.isprintable() else "?" for character in text[:80])


def _user() -> str:
    # A container's UID often has no name.
    with contextlib.suppress(KeyError, OSError):
        return getpass.getuser()
    return f"uid {os.getuid()}"
