"""Passing each signal on to the job exactly once.

The job is in the launcher's process group, so a signal to the group, or to every process in turn, reaches it directly.
Only a signal to the launcher alone must be passed on: one that the witness, also in the group, did not get.
"""

import contextlib
import ctypes
import math
import os
import resource
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable, Collection
from subprocess import DEVNULL, Popen

from tflaunch.host.processes import die_with_parent, libc, send
from tflaunch.launch.supervise import witness
from tflaunch.protocol.messages import debug

END_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
# A scheduler warns of the time limit with these.
WARNING_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}
PAUSE_SIGNALS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# A sender that signals each process in turn has this long to get from the launcher to the witness, or back.
SENDER_GAP_S = 0.25
# `timeout` signals the launcher and then its group. A busy program would take the two for one, so the launcher does.
REPEAT_S = 0.1
WITNESS_PATIENCE_S = 5.0
# struct signalfd_siginfo: the signal, its code and its sender.
SIGNAL_INFO = struct.Struct("I4xiI112x")


class SignalRelay:
    """Takes over this process's signals, so make it before any thread. `on_end` is called as one may end the job."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self.told_to_end: int | None = None
        self.told_or_warned = False
        # The signals that, when they last came, did not reach the group.
        self.passed_on: set[int] = set()
        self._on_end = on_end
        # The signals that the launcher and the witness got, each with the time at which it was read.
        self._held: list[tuple[int, float]] = []
        self._witnessed: list[tuple[int, float]] = []
        self._owes_sigcont = False
        self._inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # With SIGCHLD ignored, the kernel would discard the job's status.
        self._inherited_sigchld = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if callable(signal.getsignal(signal.SIGINT)):
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        # Not signal.sigtimedwait, which returns garbage if its time runs out while the process is stopped.
        libc.sigfillset(every_signal := ctypes.create_string_buffer(128))
        self._signals = libc.signalfd(-1, every_signal, os.O_CLOEXEC)

    def restore(self) -> None:
        """Put back the signal settings that the launcher inherited."""
        signal.signal(signal.SIGCHLD, self._inherited_sigchld)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._inherited_mask)

    def start_witness(self, job: Collection[int], command: list[str]) -> None:
        """Call this after starting the job, so that the witness gets no signal that the job missed."""
        folder, script = os.path.split(witness.__file__)
        # With the job's words and not tflaunch's, `pkill -f` matches the witness when it matches the job.
        words = [os.path.realpath(sys.executable), "-IS", script, ",".join(map(str, job)), *command]
        self._link, far_end = socket.socketpair()
        with far_end.makefile("rb") as end, far_end:
            self.witness = Popen(words, cwd=folder, stdin=end, stdout=end, stderr=DEVNULL, preexec_fn=die_with_parent)
        self._sources = [self._link.fileno(), self._signals]

    def close(self) -> None:
        self._receive(0)
        self.witness.kill()
        self.witness.wait()

    def pass_on(self, job: Collection[int], timeout: float) -> None:
        """Wait up to `timeout` for a signal or a change in a child, and send `job` the signals that are due."""
        self._receive(min([timeout, *(when + SENDER_GAP_S - time.monotonic() for _, when in self._held)]))
        while self._held and self._held[0][1] + SENDER_GAP_S <= time.monotonic():
            number, when = self._held.pop(0)
            reached_group = self._was_witnessed(number, when - SENDER_GAP_S)
            if number == signal.SIGCONT and self._owes_sigcont:
                reached_group = self._owes_sigcont = False
            if not reached_group:
                self.passed_on.add(number)
            missed = [pid for pid in job if not reached_group or os.getpgid(pid) != os.getpgrp()]
            debug(f"signal {number}: " + (f"passing it on to {missed}" if missed else "the job got it directly"))
            for pid in missed:
                send(pid, number)

    def note_warning(self) -> None:
        """From now on, a job that exits with 0 may have been stopped."""
        self.told_or_warned = True
        self._on_end()

    def stop_with_the_job(self, number: int) -> None:
        """Stop until SIGCONT, so that the shell sees the job as stopped."""
        self._tell_witness(witness.STOPPING)
        self._receive(0)
        if signal.SIGCONT not in dict(self._held):
            take_default_action(number)
        self._tell_witness(witness.RUNNING)

    def _receive(self, timeout: float) -> None:
        while ready := select.select(self._sources, [], [], max(timeout, 0))[0]:
            timeout, numbers = 0, b""
            if ready == [self._signals]:
                self._hold(*SIGNAL_INFO.unpack(os.read(self._signals, SIGNAL_INFO.size)))
                continue
            with contextlib.suppress(ConnectionError):
                numbers = self._link.recv(4096)
            if not numbers:  # The witness was killed, so every signal is passed on.
                self._sources = [self._signals]
            self._owes_sigcont |= witness.STOPPED_THE_JOB in numbers
            self._witnessed += [(number, time.monotonic()) for number in numbers]

    def _hold(self, number: int, code: int, sender: int) -> None:
        if sender in (os.getpid(), self.witness.pid) or (number == signal.SIGCHLD and code > 0):
            return
        if number < signal.SIGRTMIN and time.monotonic() - dict(self._held).get(number, -math.inf) < REPEAT_S:
            return
        self.passed_on.discard(number)
        if number in END_SIGNALS | WARNING_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:
            self.told_to_end = number if number in END_SIGNALS else self.told_to_end
            self.note_warning()
        # As in the kernel, SIGCONT and a signal to pause cancel each other.
        cancelled = PAUSE_SIGNALS if number == signal.SIGCONT else {signal.SIGCONT} if number in PAUSE_SIGNALS else ()
        self._witnessed = [seen for seen in self._witnessed if seen[0] not in cancelled]
        self._held = [held for held in self._held if held[0] not in cancelled] + [(number, time.monotonic())]

    def _was_witnessed(self, number: int, since: float) -> bool:
        if witness.state_of(self.witness.pid) == b"T":  # The group was stopped, and only the launcher continued.
            self._owes_sigcont = True
            self.witness.send_signal(signal.SIGCONT)
        self._witnessed = [seen for seen in self._witnessed if seen[1] >= since and seen[0] != witness.ANSWER]
        self._tell_witness(witness.QUESTION)  # On a busy machine it may not have run yet.
        deadline = time.monotonic() + WITNESS_PATIENCE_S
        while witness.ANSWER not in dict(self._witnessed) and self._sources[1:] and time.monotonic() < deadline:
            self._receive(SENDER_GAP_S)
        if match := next((seen for seen in self._witnessed if seen[0] == number), None):
            self._witnessed.remove(match)
        return bool(match)

    def _tell_witness(self, message: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self._link.send(message)


def take_default_action(number: int) -> None:
    """End or stop this process as the signal would, but with no core dump."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL and SIGSTOP have no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, {number}))
