"""Putting off SIGTERM, SIGUSR1 and SIGUSR2 until training has finished its step and saved.

The handlers are in place only while a loop trains. Python runs them in the main thread, and not during a step, so
a thread that reads the interpreter's wakeup pipe keeps the deadline.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Callable, ContextManager, NoReturn

from tflaunch.inside.job import Job
from tflaunch.inside.watch.crashes import has_default_action
from tflaunch.reuse.ledger import STOP_MARK

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
HANDLED = (*SIGNALS, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# Only the main thread can set or run handlers, so other threads ask it to with this signal.
CALL_MAIN_SIGNAL = signal.SIGRTMAX - 4
# The part of deploy.grace for which a script's handler waits for a step, and a signal for validation.
PATIENCE = 0.25
_LIBC = ctypes.CDLL(None)
Around = Callable[[], ContextManager[None]]


class Guard:
    """One training loop's view of the signals."""

    def __init__(self, job: Job) -> None:
        self._signals = job.state(_Signals)
        self._job = job
        self.in_step = False
        self.saving = False
        self.save_wanted = False
        self.saves = 0
        self.is_main = _in_main_thread()
        # The signals whose own handlers wait for the step, with the time at which each came.
        self.deferred: list[tuple[int, float]] = []
        # What such a handler has raised, such as SystemExit.
        self.raised: BaseException | None = None

    @property
    def is_ending(self) -> bool:
        return bool(self._signals.fatal or self.raised)

    @property
    def is_overdue(self) -> bool:
        return self.is_ending and time.monotonic() > self._signals.arrived + PATIENCE * self._job.plan.grace_s

    def start(self) -> None:
        if self not in self._signals.guards:
            self._signals.guards.append(self)
            self._signals.update(self._job)

    def carry_out(self) -> None:
        """Do what the signals would have done when they came."""
        self.saves += 1
        if self._signals.fatal:
            self._signals.guards.remove(self)
            while self._signals.guards:  # Loops in other threads are still saving.
                time.sleep(0.02)
            _end_by(self._signals.fatal)
        while self.deferred:
            self._signals.run_scripts_handler(self, self.deferred.pop(0)[0], None)
        if error := self.raised:
            self.raised = None
            raise error

    def close(self) -> None:
        if self not in self._signals.guards:
            return
        self.in_step = False
        try:
            self.carry_out()
        finally:
            self._signals.guards.remove(self)
            self._signals.update(self._job)
            if self._signals.fatal and not self._signals.guards:
                _end_by(self._signals.fatal)


def prepare(job: Job) -> None:
    """Call this as TensorFlow is imported, which the main thread usually does."""
    signals = job.state(_Signals)
    if job.plan.checkpoint_dir and _in_main_thread() and not signals.main_listens:
        signal.signal(CALL_MAIN_SIGNAL, lambda *_: signals.serve(job))
        signals.main_listens = True


@contextlib.contextmanager
def around_handlers(job: Job, around: Around) -> Iterator[None]:
    """Within this, the script's own signal handlers run in that context."""
    signals = job.state(_Signals)
    signals.observers.append(around)
    signals.update(job)
    try:
        yield
    finally:
        signals.observers.remove(around)
        signals.update(job)


def _has_own_handler(job: Job) -> bool:
    signals = job.state(_Signals)
    handlers = (signal.getsignal(number) for number in HANDLED)
    return any(isinstance(each, _Observed) for each in (*handlers, *signals.previous.values()))


def script_was_signalled(job: Job) -> bool:
    """Whether a handler of the script's may have been told to end training."""
    is_stopping = _has_own_handler(job) and Path(str(job.plan.fit_ledger), STOP_MARK).exists()
    return job.state(_Signals).script_got_one or is_stopping


class _Observed:
    def __init__(self, handler: Callable[[int, FrameType | None], object], observers: list[Around]) -> None:
        self.handler = handler
        self.observers = observers

    def __call__(self, number: int, frame: FrameType | None) -> None:
        with contextlib.ExitStack() as stack:
            for around in self.observers:
                stack.enter_context(around())
            self.handler(number, frame)


class _Signals:
    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.observers: list[Around] = []
        self.previous: dict[int, Any] = {}
        # The signal that ends the process once every loop has saved.
        self.fatal: int | None = None
        self.arrived = 0.0
        self.script_got_one = False
        self.main_listens = False
        self._wakeup: int | None = None
        self._scripts_wakeup: int | None = None
        os.register_at_fork(after_in_child=self._forget)

    def update(self, job: Job) -> None:
        if _in_main_thread():
            self.serve(job)
        elif self.main_listens:
            _call_main()
        elif self.guards:
            job.notice("warning: a signal cannot save this fit; import TensorFlow in the main thread first")

    def serve(self, job: Job) -> None:
        """In the main thread: set or remove the handlers, and run those of the script that have waited long enough."""
        if not self.guards:
            self._remove()
        for number in HANDLED:
            present = signal.getsignal(number)
            if isinstance(present, _Observed):
                if not self.observers:
                    signal.signal(number, present.handler)
            elif self.observers and callable(present) and present not in (self.handle, signal.default_int_handler):
                signal.signal(number, _Observed(present, self.observers))
        if self.guards and self._scripts_wakeup is None:
            self._install(job)
        for guard in self.guards:
            while guard.deferred and time.monotonic() >= guard.deferred[0][1] + PATIENCE * job.plan.grace_s:
                self.run_scripts_handler(guard, guard.deferred.pop(0)[0], None)

    def handle(self, number: int, frame: FrameType | None) -> None:
        if callable(self.previous[number]):
            self.script_got_one = True
        elif signal.getsignal(number) != self.handle:  # A later handler of the script's calls the one that it replaced.
            return
        else:
            self.fatal = self.fatal or number
        self.arrived = time.monotonic()
        for guard in self.guards:
            guard.save_wanted = True
        interrupted = next((guard for guard in reversed(self.guards) if guard.is_main), None)
        if not callable(self.previous[number]):
            if not self.guards:
                _end_by(number)
        elif interrupted is None:
            self.previous[number](number, frame)
        elif interrupted.in_step:
            interrupted.deferred.append((number, self.arrived))
        else:
            self.run_scripts_handler(interrupted, number, frame)

    def run_scripts_handler(self, guard: Guard, number: int, frame: FrameType | None) -> None:
        try:
            self.previous[number](number, frame or sys._getframe())
        except BaseException as error:
            if guard.raised:
                raise
            guard.raised = error

    def _install(self, job: Job) -> None:
        if self._wakeup is None:
            reading, self._wakeup = os.pipe()
            os.set_blocking(self._wakeup, False)
            threading.Thread(target=self._watch, args=(job, reading), daemon=True).start()
        self._scripts_wakeup = signal.set_wakeup_fd(self._wakeup)
        for number in SIGNALS:
            present = signal.getsignal(number)
            if present != self.handle and (callable(present) or has_default_action(number)):
                self.previous[number] = present
                signal.signal(number, self.handle)

    def _remove(self) -> None:
        if self._scripts_wakeup is None:
            return
        for number, previous in self.previous.items():
            if signal.getsignal(number) == self.handle:
                signal.signal(number, previous)
        if (present := signal.set_wakeup_fd(self._scripts_wakeup)) != self._wakeup:
            signal.set_wakeup_fd(present)
        self._scripts_wakeup = None

    def _forget(self) -> None:
        """A fork, such as a loader's, has no loop to save, and its pool ends it with SIGTERM."""
        self._remove()
        self.guards, self.fatal, self._wakeup = [], None, None

    def _watch(self, job: Job, reading: int) -> None:
        while number := os.read(reading, 1)[0]:
            with contextlib.suppress(OSError):
                os.write(self._scripts_wakeup or -1, bytes([number]))
            if number in SIGNALS and signal.getsignal(number) == self.handle:
                waiting = [(guard, guard.saves) for guard in self.guards]
                threading.Thread(target=self._keep_deadline, args=(job, number, waiting), daemon=True).start()

    def _keep_deadline(self, job: Job, number: int, waiting: list[tuple[Guard, int]]) -> None:
        grace, is_scripts = job.plan.grace_s, callable(self.previous[number])
        deadline = time.monotonic() + max(grace - 1, grace / 2)
        while time.monotonic() < deadline or any(guard.saving for guard in self.guards):
            time.sleep(0.1)
            if self.main_listens and any(guard.deferred for guard in self.guards):
                _call_main()
        late = [guard for guard, saves in waiting if guard in self.guards and guard.saves == saves]
        if not is_scripts or any(guard.raised or (guard.in_step and number == signal.SIGTERM) for guard in late):
            job.notice(f"warning: no step ended within deploy.grace ({grace:g}s), so the job ends without saving")
            _end_by(number, flush=False)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _call_main() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, CALL_MAIN_SIGNAL)


def _end_by(number: int, flush: bool = True) -> NoReturn:
    for stream in (sys.stdout, sys.stderr) if flush else ():
        with contextlib.suppress(Exception):
            stream.flush()
    _LIBC.signal(number, None)
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # The first process of a container is deaf to its own signals.
