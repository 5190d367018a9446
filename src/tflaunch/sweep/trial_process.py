"""A trial's launcher: a fork of the sweep, which has already read the spec and imported everything."""

from __future__ import annotations

import contextlib
import importlib
import os
import select
import signal
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from tflaunch.host.processes import PR_SET_PDEATHSIG, libc
from tflaunch.jobs import own
from tflaunch.jobs.entries import Entry
from tflaunch.launch.checkpoints.fingerprint import first_entries
from tflaunch.launch.job import run_job
from tflaunch.launch.supervise.signals import END_SIGNALS
from tflaunch.launch.target import Target
from tflaunch.protocol.errors import TflaunchError
from tflaunch.protocol.messages import report_error
from tflaunch.reuse.fingerprint import Log
from tflaunch.spec.load import LoadedSpec
from tflaunch.sweep.changes import FINGERPRINT
from tflaunch.sweep.folder import LOG

# A launcher imports these when it needs them. Here that is done once, and not by each fork.
for name in ("launch.supervise.parent", "launch.checkpoints.folder", "report.recorder", "report.comparison.baseline"):
    importlib.import_module(f"tflaunch.{name}")


class Pipe:
    """Neither end ever blocks."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self.writer, f"{line}\n".encode())

    def read(self, patience_s: float = 0.0) -> bytes:
        select.select([self.reader], [], [], patience_s)
        with contextlib.suppress(BlockingIOError):
            return os.read(self.reader, 1 << 16)
        return b""


def start_trial(
    loaded: LoadedSpec, target: Target, entry: Entry, folder: Path, events: Pipe, freed: Pipe, *, for_ever: bool
) -> int:
    """Returns its pid, which it writes to `events` with each event. A line in `freed` has it look for GPUs at once."""
    sweep = os.getpid()

    def tell_sweep(event: str) -> None:
        events.write(f"{os.getpid()} {event}")
        if event == "running":  # An edit made while it waited is part of what it runs.
            log = Log(folder / FINGERPRINT)
            log.add(*first_entries(log.header, loaded.spec, target, os.environ))

    def launch() -> int:
        # If the sweep is killed, its trials stop as they would on Ctrl-C.
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != sweep:
            return 128 + signal.SIGTERM
        own.leave_terminal(folder / LOG)
        job = own.current = own.OwnJob()
        job.is_named, job.waits_for_ever, job.trial_log = True, for_ever, str(folder / FINGERPRINT)
        job.listener, job.pause = tell_sweep, freed.read
        job.adopt(entry)
        signal.set_wakeup_fd(-1)
        for number in (number for number in (*END_SIGNALS, signal.SIGCHLD) if callable(signal.getsignal(number))):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return job.run(lambda: run_job(loaded, target, quiet=False, trace=None))

    # Until the fork has reset the handlers, its signals would pass for the sweep's.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return os.fork() or _exit_after(launch)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _exit_after(launch: Callable[[], int]) -> NoReturn:
    """The fork must never return into the sweep's loop."""
    status = 1
    try:
        status = launch()
    except TflaunchError as error:
        report_error(error)
        status = error.status
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
