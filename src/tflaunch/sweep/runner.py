"""Running the trials. Only the next one has a process, which waits in the machine's queue as any job does."""

from __future__ import annotations

import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from tflaunch.host.processes import shell_status
from tflaunch.jobs import own
from tflaunch.jobs.process import look_up
from tflaunch.jobs.stopping import Processes, Stop
from tflaunch.launch.supervise.signals import END_SIGNALS
from tflaunch.launch.target import Target
from tflaunch.protocol.messages import counted
from tflaunch.report.progress import read_diverged, read_latest
from tflaunch.report.results import State
from tflaunch.reuse.fingerprint import Log
from tflaunch.spec.load import LoadedSpec
from tflaunch.sweep.changes import FINGERPRINT, note_variables
from tflaunch.sweep.display import Display, Started
from tflaunch.sweep.folder import LOG, SweepFolder
from tflaunch.sweep.trial import for_trial
from tflaunch.sweep.trial_process import Pipe, start_trial

# Without `parallel`, a small memory.limit would start thousands.
MOST_AT_ONCE = 64
IDLE_LOOK_S, STOPPING_LOOK_S = 1.0, 0.1
# The results so far are written as trials start and end, in about this share of the time.
WRITING_SHARE, LONGEST_WRITING_PAUSE_S = 0.01, 30.0


class Runner:
    def __init__(
        self,
        name: str,
        loaded: LoadedSpec,
        target: Target,
        folder: SweepFolder,
        display: Display,
        write_results: Callable[[], object],
    ) -> None:
        # The signal that stopped the sweep, and the status of a trial that could not start.
        self.stopped_by: int | None = None
        self.refusal: int | None = None
        self._name, self._loaded, self._target, self._folder, self._display = name, loaded, target, folder, display
        self._queue = deque(result.trial for result in folder.results if result.state != "succeeded")
        self._started: dict[int, Started] = {}
        self._stops: list[Stop] = []
        self._most = loaded.spec.sweep.parallel or MOST_AT_ONCE
        self._events, self._signals, self._freed = Pipe(), Pipe(), Pipe()
        self._write_results, self._written, self._next_write = write_results, list(folder.results), 0.0

    def run(self) -> None:
        signal.set_wakeup_fd(self._signals.writer, warn_on_full_buffer=False)
        # nohup's SIGHUP stays ignored.
        caught = [number for number in END_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        for number in (*caught, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        while self._queue or self._started or self._stops:
            is_starting = any(each.since is None for each in self._started.values())
            if self._queue and not is_starting and len(self._started) < self._most:
                self._start(self._queue.popleft())
            own.current.note(f"{counted(len(self._queue), 'more trial')} to start" if self._queue else None)
            self._display.refresh(self._started.values())
            self._keep_results_current()
            pause = STOPPING_LOOK_S if self._stops else IDLE_LOOK_S
            select.select([self._events.reader, self._signals.reader], [], [], pause)
            for number in END_SIGNALS.intersection(self._signals.read()):
                self._stop(number)
            self._collect()
            if self._stops:
                machine = Processes()
                self._stops = [stop for stop in self._stops if not stop.advance(machine)]

    def _keep_results_current(self) -> None:
        if (now := time.monotonic()) >= self._next_write and self._written != self._folder.results:
            self._written = list(self._folder.results)
            self._write_results()
            self._next_write = time.monotonic() + min((time.monotonic() - now) / WRITING_SHARE, LONGEST_WRITING_PAUSE_S)

    def _start(self, number: int) -> None:
        spec, folder = self._loaded.spec, self._folder.of(number)
        loaded, target = for_trial(self._loaded, self._target, spec.sweep.trial(number))
        folder.mkdir(0o700, exist_ok=True)
        (folder / LOG).touch(0o600)
        resumes = self._folder.has_checkpoint(number)
        earlier = Log.open(folder / FINGERPRINT) if resumes else None
        if earlier:
            earlier.move_to(self._folder.header.folder)
        Log.create(folder / FINGERPRINT, self._folder.header, earlier.entries if earlier else ())
        entry = own.new_entry(f"{self._name}.{number}", "", target.arguments, spec.deploy.grace)
        entry.log = os.fsencode(folder / LOG)
        started = Started(number, entry, folder / LOG, (folder / LOG).stat().st_size, resumes)
        # gpus.wait limits the wait for other jobs, and not that for the sweep's own trials.
        for_ever = bool(self._started) or not (spec.gpus and spec.gpus.wait)
        pid = start_trial(loaded, target, entry, folder, self._events, self._freed, for_ever=for_ever)
        self._started[pid] = started

    def _collect(self) -> None:
        # Statuses are taken first, so that every event of a trial that has ended is read before its status.
        statuses = [os.waitpid(pid, os.WNOHANG) for pid in self._started]
        for sender, event in map(str.split, self._events.read().decode().splitlines()):
            self._hear(self._started[int(sender)], event)
        for pid, status in statuses:
            if pid:
                self._freed.write("")
                self._ended(self._started.pop(pid), shell_status(os.waitstatus_to_exitcode(status)))

    def _hear(self, trial: Started, event: str) -> None:
        if event == "unlimited":
            self._most = self._loaded.spec.sweep.parallel or 1
            return
        if event == "running":
            trial.since, before = time.monotonic(), self._folder.results[trial.number]
            earlier = {} if trial.resumes else {"seconds": 0.0, "outdated": False}
            self._folder.save(replace(before, state="running", status=None, epoch=None, metrics={}, **earlier))
            self._display.started(trial)
        elif len(self._started) == 1:
            self._display.waiting(trial)
        own.current.listener(event)

    def _ended(self, trial: Started, status: int) -> None:
        was_stopped = trial.was_stopped or trial.entry.was_stopped
        if trial.since is None:
            if not was_stopped:  # What keeps one trial from starting would keep the others too.
                self.refusal = status or 1
                self._queue.clear()
                self._display.could_not_start(trial)
            return
        state: State = "stopped" if was_stopped else "failed" if status else "succeeded"
        note_variables(self._folder.of(trial.number), self._folder.environ_of(trial.number))
        before = self._folder.results[trial.number]
        seconds = round(before.seconds + time.monotonic() - trial.since, 2)
        latest, diverged = read_latest(trial.entry.progress), bool(read_diverged(trial.entry.progress))
        ended = replace(before, state=state, status=status, seconds=seconds)
        self._folder.save(replace(ended, epoch=latest.epoch, metrics=latest.metrics, diverged=diverged))
        self._display.ended(trial)

    def _stop(self, number: int) -> None:
        if self.stopped_by:
            for stop in self._stops if number == signal.SIGINT else ():
                stop.deadline = 0
            return
        self._collect()  # Those that have ended by themselves keep their results.
        self.stopped_by = number
        self._queue.clear()
        granted = own.current.entry.granted_grace if own.current.entry else None
        grace_s = self._loaded.spec.deploy.grace if granted is None else granted
        for pid, trial in reversed(self._started.items()):
            trial.was_stopped = True
            trial.entry.mark_stopped()
            found = look_up(pid)
            self._stops.append(Stop(trial.entry.id, found.process if found else None, grace_s))
        self._display.stopping(grace_s)
