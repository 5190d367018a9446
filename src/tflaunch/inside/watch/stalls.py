"""Noticing that a `fit` or a `steps` loop has stopped moving. A step only adds to a counter; a thread does the rest."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, cast

from tflaunch.inside.compat.callbacks import event
from tflaunch.inside.compat.model import Mode
from tflaunch.inside.compat.trainer import Trainer
from tflaunch.inside.job import Job
from tflaunch.inside.patches import Feature, Patch
from tflaunch.inside.watch import stacks
from tflaunch.inside.watch.buffers import Buffers
from tflaunch.protocol.files import lock
from tflaunch.protocol.messages import duration
from tflaunch.protocol.progress import PULSE, AwakeClock, Pulse

LOOK_EVERY_S = 1.0
# A stall is this many times the longest pause between two steps so far, and at least so long.
TIMES_THE_LONGEST, LEAST_S = 10, 300.0
# A first step is at work, compiling or filling a buffer, while the process uses this much of a CPU. After so long,
# it is more likely to be spinning.
BUSY_SHARE, LONGEST_START_S = 0.1, 3600.0
# TensorFlow's own line about a shuffle buffer comes after this long, but its log level hides that.
FILLING_S = 10.0


class Silence:
    """The time since a loop last moved. A first step counts only while the process does nothing."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._longest = self._since_move = 0.0

    def observe(self, seconds: float, *, has_moved: bool, is_first_step: bool, cpu_s: float) -> None:
        if has_moved and not self.is_stall:
            self._longest = max(self._longest, self.seconds)
        self._since_move = 0.0 if has_moved else self._since_move + seconds
        is_at_work = is_first_step and cpu_s > BUSY_SHARE * seconds and self._since_move <= LONGEST_START_S
        self.seconds = 0.0 if has_moved or is_at_work else self.seconds + seconds

    @property
    def is_stall(self) -> bool:
        return self.seconds >= max(LEAST_S, TIMES_THE_LONGEST * self._longest)


class _Loop:
    """The outermost loop of a thread. Validation, and a loop within this one, count as its progress."""

    def __init__(self, job: Job) -> None:
        self.moves = 0
        # How many moves there were when the fit, its validation or a prediction last began.
        self.began_at = 0
        self.ended = threading.Event()
        self._job, self._thread = job, threading.get_ident()

    def watch(self) -> None:
        job, silence, clock = self._job, Silence(), AwakeClock()
        seen, cpu_s, has_warned = 0, time.process_time(), False
        with _Pulses(job.plan.progress_dir, self._thread) as pulses:
            pulses.write(Pulse(0.0, None))
            while not self.ended.wait(LOOK_EVERY_S):
                moves, cpu_now = self.moves, time.process_time()
                silence.observe(
                    clock.lap(), has_moved=moves != seen, is_first_step=moves == self.began_at, cpu_s=cpu_now - cpu_s
                )
                seen, cpu_s, stall = moves, cpu_now, None
                if silence.is_stall or 0 < job.plan.stall_s <= silence.seconds:
                    stall = f"no step has ended for {duration(round(silence.seconds))}; {self._waiting()}"
                    if not has_warned:
                        job.notice(f"warning: {stall}")
                    has_warned = True
                elif not moves and clock.total >= FILLING_S:
                    self._say_if_filling()
                pulses.write(Pulse(round(silence.seconds, 1), stall))

    def _waiting(self) -> str:
        reason, place = stacks.waiting_of(self._thread)
        if reason == stacks.STEP:
            reason = "the GPU" if self._job.plan.uuids else reason
            reason += " or another worker" if self._job.peers else ""
        return f"the job waits for {reason}" + (f", at {place}" if place else "")

    def _say_if_filling(self) -> None:
        buffers = [each for each in list(self._job.state(Buffers).by_place.values()) if each.kind != "cache"]
        if buffers and stacks.waiting_of(self._thread).reason == stacks.INPUT:
            largest = max(buffers, key=lambda each: each.elements or 0)
            self._job.notice(f"waiting for the first batch, before which this must fill: {largest}", "filling")


class _Pulses(contextlib.ExitStack):
    """The launcher enforces `timeout.stall` from this file, also when this thread can no longer run."""

    def __init__(self, folder: str | None, thread: int) -> None:
        super().__init__()
        self._path = folder and os.path.join(folder, f"{PULSE}{os.getpid()}-{thread}")
        self._descriptor: int | None = None

    def write(self, pulse: Pulse) -> None:
        with contextlib.suppress(OSError):
            if self._path and self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
                self.callback(self._remove, self._path, self._descriptor)
                lock(self._descriptor, patience_s=1)
            if self._descriptor is not None:
                os.pwrite(self._descriptor, json.dumps(pulse).encode() + b"\n", 0)

    @staticmethod
    def _remove(path: str, descriptor: int) -> None:
        os.close(descriptor)
        with contextlib.suppress(OSError):
            os.unlink(path)


class _Thread(threading.local):
    loop: _Loop | None = None


@contextlib.contextmanager
def _watching(job: Job) -> Iterator[_Loop]:
    thread = job.state(_Thread)
    if thread.loop:
        thread.loop.began_at = thread.loop.moves
        yield thread.loop
        return
    thread.loop = loop = _Loop(job)
    watcher = threading.Thread(target=loop.watch, name="tflaunch stalls", daemon=True)
    watcher.start()
    try:
        yield loop
    finally:
        thread.loop = None
        loop.ended.set()
        watcher.join(LOOK_EVERY_S)


class WatchedSteps:
    """`tflaunch.steps` in a job. Its `steps` are a range, or a loop that is saved."""

    def __init__(self, job: Job, steps: Iterable[int]) -> None:
        self._job, self._steps = job, steps

    def __len__(self) -> int:
        return len(cast(Sized, self._steps))

    def __getitem__(self, index: Any) -> Any:
        return cast(range, self._steps)[index]

    def __iter__(self) -> Iterator[int]:
        with _watching(self._job) as loop:
            for number in self._steps:
                yield number
                loop.moves += 1


def _fit(job: Job, fit: Callable[[Any], object], model: Any) -> object:
    with _watching(job):
        return fit(model)


def _step_ends(job: Job, deliver: Callable[..., object], callbacks: object, step: int, logs: object) -> object:
    if loop := job.state(_Thread).loop:
        loop.moves += 1
    return deliver(callbacks, step, logs)


def _pass_begins(job: Job, deliver: Callable[..., object], callbacks: object, logs: object) -> object:
    if loop := job.state(_Thread).loop:
        loop.began_at = loop.moves
    return deliver(callbacks, logs)


@functools.lru_cache(maxsize=None)
def of_fits(package: str) -> Feature:
    """Apply this last, so that the steps that a resumed fit goes over count too."""
    return Feature(
        "noticing a stalled `fit`",
        lambda plan: True,
        (
            Patch(Trainer(package).loops[Mode.TRAIN], _fit),
            *(Patch(event(package, f"{mode.value}_batch", "end"), _step_ends) for mode in Mode),
            *(Patch(event(package, mode.value, "begin"), _pass_begins) for mode in (Mode.TEST, Mode.PREDICT)),
        ),
        required=lambda plan: plan.stall_s,
    )
