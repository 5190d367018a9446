"""Starting the job's processes, passing signals on to them, and ending them together."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from typing import IO

from tflaunch.launch.target import start_failure
from tflaunch.protocol.errors import GpuUnavailable, SpecError, TryLater
from tflaunch.protocol.messages import report_error
from tflaunch.protocol.peers import PeerLost, Peers

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
WATCHED_SIGNALS = STOP_SIGNALS | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGCHLD}
PR_SET_PDEATHSIG = 1
# After a failure: how long the others get to fail by themselves, and then to obey SIGTERM.
OWN_END_S = 2.0
TERM_S = 8.0


def shell_status(code: int) -> int:
    return 128 - code if code < 0 else code


class Supervisor:
    """One child for each environment. Several are local workers; one, with `peers`, is a worker of a cluster."""

    def __init__(self, command: list[str], environments: list[dict[str, str]], peers: Peers | None) -> None:
        self.peers = peers
        self.several = len(environments) > 1
        self.told_to_stop: int | None = None
        self._finished_peers: set[int] = set()
        self._pumps: list[threading.Thread] = []
        # Blocked before any thread starts, so that all of them come to `_pass_on_signals`.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED_SIGNALS)
        self._prctl = ctypes.CDLL(None).prctl
        self.children = [self._start(command, environ, rank) for rank, environ in enumerate(environments)]
        for rank, child in enumerate(self.children if self.several else []):
            for pipe, stream in ((child.stdout, 1), (child.stderr, 2)):
                self._pumps.append(threading.Thread(target=_pump, args=(pipe, stream, rank), daemon=True))
                self._pumps[-1].start()

    def wait(self, before_stop: Callable[[], None]) -> int:
        """The job's status, negative for a signal. `before_stop` is called before a signal to stop is passed on."""
        self._before_stop = before_stop
        failure = self._first_failure()
        code = self._end_after(*failure) if failure else 0
        for pump in self._pumps:
            pump.join(OWN_END_S)  # A grandchild may keep the pipe open.
        return code

    def die_of(self, number: int) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        os.kill(os.getpid(), number)

    def _start(self, command: list[str], environ: dict[str, str], rank: int) -> subprocess.Popen[bytes]:
        def prepare() -> None:
            self._prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        pipe = subprocess.PIPE if self.several else None
        try:
            return subprocess.Popen(
                command,
                env={"PYTHONUNBUFFERED": "1"} | environ if self.several else environ,
                stdin=subprocess.DEVNULL if rank else None,
                stdout=pipe,
                stderr=pipe,
                close_fds=False,
                start_new_session=self.several,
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
                if failure := self._news():
                    return failure
                codes = [child.poll() for child in self.children]
                for rank, code in enumerate(codes, own_rank):
                    if code:
                        return rank, code
                if None not in codes:
                    if not self.peers or self.told_to_stop:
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
            self._pass_on_signals()

    def _news(self) -> tuple[int, int | None] | None:
        for link in self.peers.with_news() if self.peers else []:
            assert self.peers
            rank, code = self.peers.receive(link)
            if code != 0:
                return rank, code
            self._finished_peers.add(link)
        return None

    def _tell_peers(self, rank: int, code: int | None) -> None:
        for link in self.peers.links if self.peers else []:
            assert self.peers
            with contextlib.suppress(PeerLost):
                self.peers.send(link, [rank, code])

    def _end_after(self, rank: int, code: int | None) -> int:
        self._tell_peers(rank, code)
        self._wait_for_children(TERM_S if self.told_to_stop else OWN_END_S)
        own_codes = {child.poll() for child in self.children}
        self._signal_children(signal.SIGTERM)
        self._wait_for_children(TERM_S)
        self._signal_children(signal.SIGKILL)
        self._wait_for_children(TERM_S)
        if code is not None and own_codes == {code}:
            return code
        if self.told_to_stop:
            return -self.told_to_stop
        if code in (GpuUnavailable.status, SpecError.status):  # Starting again would not help.
            return code
        how = "has gone" if code is None else f"ended with status {shell_status(code)}"
        report_error(TryLater(f"worker {rank} {how}, so the others were stopped", "start all of the workers again"))
        return TryLater.status

    def _wait_for_children(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(child.poll() is None for child in self.children) and time.monotonic() < deadline:
            self._pass_on_signals()

    def _pass_on_signals(self) -> None:
        received = signal.sigtimedwait(WATCHED_SIGNALS, 0.05 if self.peers else 0.5)
        if received is None or received.si_signo == signal.SIGCHLD:
            return
        number = received.si_signo
        if number in STOP_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:
            self.told_to_stop = number
            self._before_stop()
        # The terminal sends Ctrl-C to a lone child itself, as that child is in this process group.
        from_terminal = received.si_code > 0 and number in (signal.SIGINT, signal.SIGQUIT)
        if self.several or not from_terminal:
            self._signal_children(number)

    def _signal_children(self, number: int) -> None:
        for child in self.children:
            if self.several:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, number)
            else:
                child.send_signal(number)


def _pump(pipe: IO[bytes], stream: int, rank: int) -> None:
    for line in pipe:
        with contextlib.suppress(OSError):
            os.write(stream, f"[worker {rank}] ".encode() + line.removesuffix(b"\n") + b"\n")
