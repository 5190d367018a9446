"""Starting the job's processes, waiting for them, and ending them together."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from typing import NamedTuple

from tflaunch.host.processes import PR_SET_CHILD_SUBREAPER, descendants, die_with_parent, libc, send, shell_status
from tflaunch.launch.supervise.signals import SignalRelay
from tflaunch.launch.supervise.time_limits import TimeLimits
from tflaunch.launch.supervise.worker_output import SharedStream
from tflaunch.launch.target import start_failure
from tflaunch.protocol.errors import (
    BYSTANDER_STATUS,
    KUBERNETES_JOB_VARIABLE,
    GpuUnavailable,
    SpecError,
    TimedOut,
    TryLater,
)
from tflaunch.protocol.messages import debug, report_error
from tflaunch.protocol.peers import PeerLost, Peers

# After a failure: how long the others get to fail by themselves, and then to obey SIGTERM.
OWN_END_S = 2.0
TERM_S = 8.0
# In place of a status: that worker was told to end, and the others may fail before it has ended.
STOPPING = "stopping"
# In place of a status, as a script may exit with 124 by itself.
TIME_IS_UP = 1000


class Saving(NamedTuple):
    """For a job with checkpoints: the processes that save on a signal, and how long they may take."""

    trainers: Callable[[], set[int]]
    grace_s: float


class Supervisor:
    """One child for each environment. Several are local workers; one, with `peers`, is a worker of a cluster."""

    def __init__(
        self,
        command: list[str],
        environments: list[dict[str, str]],
        peers: Peers | None,
        signals: SignalRelay,
        saving: Saving | None,
        limits: TimeLimits | None,
    ) -> None:
        self.limits = limits
        # The status of the first child that has failed by itself, or 0.
        self.own_failure = 0
        self.saving = saving
        self.peers = peers
        self.signals = signals
        self.several = len(environments) > 1
        self._finished_peers: set[int] = set()
        self._under_job = bool(os.environ.get(KUBERNETES_JOB_VARIABLE))
        self._a_worker_is_stopping = False
        self._stopped_by: dict[int, int] = {}
        self._signalled_orphans: set[int] = set()
        # The launcher may have children already, such as the tee of `> >(tee log)`.
        self._ends_descendants = self.several or limits is not None
        self._strangers = descendants(os.getpid()) if self._ends_descendants else set()
        # So that a worker's orphans stay among the descendants.
        libc.prctl(PR_SET_CHILD_SUBREAPER, self._ends_descendants or saving is not None)
        self.children = [self._start(command, environ, rank) for rank, environ in enumerate(environments)]
        signals.start_witness(self._running(), command)
        pipes = {1: [child.stdout for child in self.children], 2: [child.stderr for child in self.children]}
        self._streams = [SharedStream(descriptor, each) for descriptor, each in pipes.items() if all(each)]

    def wait(self) -> int:
        """The job's status, negative for a signal."""
        failure = self._first_failure()
        if failure and failure[1] == TIME_IS_UP:
            code = self._end_for_time(failure[0])
        else:
            code = self._end_after(*failure) if failure else 0
        if self._under_job and self.signals.told_to_end:
            # Kubernetes would take an evicted pod that ends with 0 for finished.
            code = code or -self.signals.told_to_end
        elif code and self._a_worker_is_stopping:
            code = BYSTANDER_STATUS
        self.signals.close()
        return code

    def finish_output(self, *, to_pipes: bool) -> bool:
        """Whether all of the workers' output could be written. A pipe cannot fail, but may be read slowly."""
        for stream in self._streams:  # A grandchild may keep a worker's pipe open.
            stream.deadline = min(stream.deadline, time.monotonic() + OWN_END_S)
        for thread in (
            thread for stream in self._streams if to_pipes or not stream.is_pipe for thread in stream.threads
        ):
            thread.join(0.5)
            if thread.is_alive():  # A reader such as `less` may take any time, so Ctrl-C and Ctrl-Z must work.
                self.signals.restore()
                thread.join()
        return not any(stream.lost_output for stream in self._streams)

    def _start(self, command: list[str], environ: dict[str, str], rank: int) -> subprocess.Popen[bytes]:
        def prepare() -> None:
            die_with_parent()
            self.signals.restore()

        pipe = subprocess.PIPE if self.several else None
        try:
            return subprocess.Popen(
                command,
                env={"PYTHONUNBUFFERED": "1"} | environ if self.several else environ,
                stdin=subprocess.DEVNULL if rank else None,
                stdout=pipe,
                # One pipe for both keeps them in order.
                stderr=subprocess.STDOUT if pipe and os.path.sameopenfile(1, 2) else pipe,
                close_fds=False,
                preexec_fn=prepare,
            )
        except OSError as error:
            raise start_failure(command[0], error) from None

    def _first_failure(self) -> tuple[int, int | None] | None:
        """The rank and status (None if unknown) of the first worker to fail, or None once all have succeeded."""
        own_rank = self.peers.rank if self.peers else 0
        reported = False
        while True:
            try:
                if self._under_job and self.signals.told_to_end:
                    self._spread_stop(own_rank)
                if self.peers and (failure := self._news(self.peers)):
                    return failure
                codes = [child.returncode for child in self.children]
                for rank, code in enumerate(codes, own_rank):
                    if code:
                        self.own_failure = code
                        return rank, code
                if None in codes and self.limits and (cause := self.limits.reached()):
                    saves = "; the same command goes on from its checkpoint" if self.saving else ""
                    report_error(TimedOut(f"{cause}, so it is stopped{saves}"))
                    return own_rank, TIME_IS_UP
                if None not in codes:
                    if not self.peers or self.signals.told_to_end:
                        return None
                    # A worker stays until all have succeeded: if one fails later, a scheduler must restart them all.
                    everyone = self._finished_peers >= set(self.peers.links)
                    if not reported and (own_rank or everyone):
                        reported = True
                        self._tell_peers(own_rank, 0)
                    if everyone:
                        return None
            except PeerLost as lost:
                return lost.rank, None
            self._attend()

    def _news(self, peers: Peers) -> tuple[int, int | None] | None:
        for link in peers.with_news():
            rank, code = peers.receive(link)
            if code == STOPPING:
                self._spread_stop(rank)
            elif code != 0:
                return rank, code
            else:
                self._finished_peers.add(link)
        return None

    def _spread_stop(self, rank: int) -> None:
        if not self._a_worker_is_stopping:
            self._a_worker_is_stopping = True
            self._tell_peers(rank, STOPPING)

    def _tell_peers(self, rank: int, code: int | str | None) -> None:
        for link in self.peers.links if self.peers else []:
            assert self.peers
            with contextlib.suppress(PeerLost):
                self.peers.send(link, [rank, code])

    def _end_for_time(self, rank: int) -> int:
        """Data loaders are left alone at first, as a step has to end before the job can save."""
        self._tell_peers(rank, TIME_IS_UP)
        if self.peers and rank != self.peers.rank:
            report_error(TimedOut(f"worker {rank} has reached its time limit, so the job is stopped"))
        self.signals.note_warning()
        for pid in self._running() | self._trainers():
            send(pid, signal.SIGTERM)
        self._wait_for(lambda: self._running() | self._trainers(), self.limits.grace_s if self.limits else TERM_S)
        self._end_all(rank)
        return TimedOut.status

    def _end_all(self, rank: int) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            for pid in self._all_processes():
                debug(f"worker {rank} has ended, so process {pid} gets {number.name}")
                send(pid, number)
            self._wait_for(self._all_processes, TERM_S)

    def _end_after(self, rank: int, code: int | None) -> int:
        self._tell_peers(rank, code)
        if self.saving and self.signals.told_or_warned:  # A shell dies of the signal while its trainer saves.
            self._wait_for(self._trainers, self.saving.grace_s)
        if self.signals.told_to_end:
            self._wait_for(self._all_processes, TERM_S)
        else:
            self._wait_for(self._running, OWN_END_S)
        own_codes = {child.returncode for child in self.children}
        self._end_all(rank)
        if code is not None and own_codes == {code}:
            return code
        if self.signals.told_to_end:
            return -self.signals.told_to_end
        if code in (GpuUnavailable.status, SpecError.status):  # Starting again would not help.
            return code
        how = "has gone" if code is None else f"ended with status {shell_status(code)}"
        report_error(TryLater(f"worker {rank} {how}, so the others were stopped", "start all of the workers again"))
        return BYSTANDER_STATUS if self.peers and self._under_job else TryLater.status

    def _running(self) -> set[int]:
        return {child.pid for child in self.children if child.returncode is None}

    def _trainers(self) -> set[int]:
        return self.saving.trainers() & descendants(os.getpid()) if self.saving else set()

    def _all_processes(self) -> set[int]:
        """The children and, of local workers or under a time limit, all that they started except daemons."""
        found = self._running()
        for pid in descendants(os.getpid()) - self._strangers if self._ends_descendants else ():
            with contextlib.suppress(ProcessLookupError):
                if pid != self.signals.witness.pid and os.getsid(pid) == os.getsid(0):
                    found.add(pid)
        return found

    def _wait_for(self, processes: Callable[[], set[int]], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while processes() and time.monotonic() < deadline:
            self._attend()

    def _attend(self) -> None:
        """Pass on signals, collect statuses, and stop if all of the job has stopped."""
        self.signals.pass_on(self._running(), 0.05 if self.peers else 0.5)
        with contextlib.suppress(ChildProcessError):
            while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = change
                self._stopped_by.pop(pid, None)
                if os.WIFSTOPPED(status):
                    self._stopped_by[pid] = os.WSTOPSIG(status)
                elif pid in self._running() and not os.WIFCONTINUED(status):
                    {child.pid: child for child in self.children}[pid].returncode = os.waitstatus_to_exitcode(status)
                    if os.WIFSIGNALED(status) and os.WTERMSIG(status) in self.signals.passed_on:
                        self._signal_orphans(os.WTERMSIG(status))
        if (running := self._running()) and running <= self._stopped_by.keys():
            self.signals.stop_with_the_job(self._stopped_by[min(running)])

    def _signal_orphans(self, number: int) -> None:
        """A shell dies of a signal without passing it on, and the trainer that it started would get no time to save."""
        looked_after = map(descendants, self._running() | self._signalled_orphans)
        orphans = (self._all_processes() | self._trainers()).difference(*looked_after)
        self._signalled_orphans |= orphans
        for pid in orphans:
            debug(f"a worker has died of signal {number}: passing it on to process {pid}")
            send(pid, number)
