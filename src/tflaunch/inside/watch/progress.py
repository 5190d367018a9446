"""Telling the launcher each fit's epoch, metrics and speed. This only watches, and no error here reaches the fit."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from tflaunch.inside.compat.callbacks import FETCHES, event
from tflaunch.inside.job import Job
from tflaunch.inside.notices import script_place
from tflaunch.inside.patches import Feature, Patch
from tflaunch.inside.watch import memory
from tflaunch.inside.watch.pace import Pace
from tflaunch.protocol.handoff import Handoff
from tflaunch.protocol.messages import debug
from tflaunch.protocol.progress import DIVERGED, FITS, LATEST, LOSSES, MAX_FITS_BYTES

# Reading a step's loss waits for the GPU, so it is rare.
LOSS_EVERY_S = 2.0
MAX_METRICS = 64
# The input is slow if it takes most of so many seconds of steady steps, and more than a bare fetch does.
SLOW_INPUT_AFTER_S, SLOW_FETCH_S = 10.0, 0.002
Source = TypeVar("Source")
Fetched = TypeVar("Fetched")


class _Fits:
    def __init__(self) -> None:
        self.by_callbacks: weakref.WeakKeyDictionary[object, _Fit] = weakref.WeakKeyDictionary()
        # By thread: the fit whose step is running.
        self.stepping: dict[int, _Fit] = {}


class Reading(NamedTuple):
    """The counters as a step ended."""

    step: int
    seconds: float
    fetches: int
    fetching_s: float


class _Fit:
    def __init__(self, job: Job, folder: str, callbacks: Any, history_class: type) -> None:
        self.id = os.urandom(4).hex()
        self._job, self._folder = job, folder
        self._pace = Pace()
        self._not_finite: set[str] = set()
        self._params = getattr(callbacks, "params", None) or {}
        # Weak, as History leads to the model, whose memory the script may want back.
        histories = [weakref.ref(each) for each in callbacks.callbacks if isinstance(each, history_class)]
        self._history: Callable[[], Any] = histories[0] if histories else lambda: None
        self._metrics: dict[str, float | None] = {}
        self._metrics_by_epoch: dict[int, dict[str, float | None]] = {}
        self._has_begun = False
        self._step_began: float | None = None
        self._next_loss_at = 0.0
        self.fetches, self.fetching_s = 0, 0.0
        self._steady_s, self._steady_fetches, self._steady_wait_s = 0.0, 0, 0.0
        self.begin_epoch(0)
        self._model = str(getattr(getattr(callbacks, "model", None), "name", ""))
        _append(folder, self.id, model=self._model, test=job.test)

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._epoch_began = int(epoch) + 1, time.monotonic()
        # Of the epoch's first step and its latest two.
        self._readings: list[Reading] = []

    def begin_step(self, step: int) -> None:
        # The fit's first step is traced and compiled.
        self._step_began = time.monotonic() if self._has_begun else None
        if not self._has_begun:
            self._note_restored(int(step))

    def end_step(self, step: int, logs: Mapping[str, Any] | None) -> None:
        now = time.monotonic()
        if self._readings:
            last = self._readings[-1]
            self._pace.add(int(step) - last.step, now - last.seconds)
            self._steady_s += now - last.seconds
            self._steady_fetches += self.fetches - last.fetches
            self._steady_wait_s += self.fetching_s - last.fetching_s
        self._readings.append(Reading(int(step), now, self.fetches, self.fetching_s))
        del self._readings[1:-2]
        if now >= self._next_loss_at:
            self._next_loss_at = now + LOSS_EVERY_S
            self._write_latest(_numbers({"loss": (logs or {}).get("loss")}))
            if advice := about_slow_input(self._steady_s, self._steady_fetches, self._steady_wait_s):
                self._job.notice(f"warning: {script_place()}: {advice}", "slow input")

    def history(self) -> dict[str, list[Any]]:
        return dict(getattr(self._history(), "history", {}))

    def end_epoch(self, logs: Mapping[str, Any] | None, lengths_before: Mapping[str, int]) -> None:
        if len(self._readings) == 1 and self._step_began:  # The whole epoch was one call.
            self._pace.add(self._readings[0].step + 1, self._readings[0].seconds - self._step_began)
        # The script's callbacks add to a copy of the logs, which History gets last.
        added = {name: each[-1] for name, each in self.history().items() if len(each) > lengths_before.get(name, 0)}
        self._metrics = self._metrics_by_epoch[self._epoch] = _numbers({**(logs or {}), **added})
        steps = self._readings[-1].step + 1 if self._readings else None
        timing = {"steps": steps, "seconds": time.monotonic() - self._epoch_began, **speed_of(self._readings)}
        _append(self._folder, self.id, epoch={"epoch": self._epoch, "metrics": self._metrics, **timing})
        self._write_latest(self._metrics)

    def end(self, callbacks: Any) -> None:
        if not self._has_begun:
            self._note_restored(None)
        peaks = [round(held.peak / memory.MIB, 1) for held in memory.held().values()]
        kept = _restored_epoch(callbacks)
        ending = {**self._pace.summary(), "peak_mib": max(peaks, default=None), "restored_epoch": kept}
        _append(self._folder, self.id, end=ending)
        if kept:
            self._epoch, self._metrics = kept, self._metrics_by_epoch[kept]
            self._write_latest(self._metrics)
        if "val_loss" in self._not_finite:  # In the first epochs it may overflow, and recover.
            self._mark_diverged(f"the val_loss of {self._model} is NaN or infinite at the end")

    def _note_restored(self, step: int | None) -> None:
        """What History holds before the first step came from a checkpoint. `step` is None if no step was left."""
        self._has_begun = True
        history = self._history()
        epochs = getattr(history, "epoch", None) or []
        if not epochs and not step:
            return
        # With validation_freq, History doesn't say which epochs the shorter lists belong to.
        whole = (
            {name: values for name, values in history.history.items() if len(values) == len(epochs)} if epochs else {}
        )
        for index, epoch in enumerate(epochs):
            self._metrics_by_epoch[int(epoch) + 1] = _numbers({name: values[index] for name, values in whole.items()})
        restored = [{"epoch": epoch, "metrics": metrics} for epoch, metrics in self._metrics_by_epoch.items()]
        done = int(epochs[-1]) + 1 if step is None else self._epoch - 1
        resume = {"epochs": done, "steps": step or 0, "steps_per_epoch": int(self._params.get("steps") or 0) or None}
        _append(self._folder, self.id, restored=restored, resume=resume)
        if epochs:
            self._epoch = done if step is None else self._epoch
            self._metrics = _numbers({name: values[-1] for name, values in history.history.items() if values})
            self._write_latest(self._metrics)

    def _say_diverged(self, loss: str) -> None:
        step = f"by step {self._readings[-1].step + 1} of" if self._readings and loss == "loss" else "in"
        text = f"the {loss} of {self._model} became NaN or infinite {step} epoch {self._epoch}"
        self._job.notice(f"warning: {text}" + (f", in {self._job.test.name}" if self._job.test else ""))
        if loss == "loss":
            self._mark_diverged(text)

    def _mark_diverged(self, text: str) -> None:
        if self._job.test:  # It may be meant, so it does not mark the whole run.
            return
        with contextlib.suppress(FileExistsError), open(os.path.join(self._folder, DIVERGED), "x") as file:
            file.write(text)

    def _write_latest(self, logs: Mapping[str, float | None]) -> None:
        for name in filter(logs.__contains__, LOSSES):
            if logs[name] is not None:
                self._not_finite.discard(name)
            elif name not in self._not_finite:
                self._not_finite.add(name)
                self._say_diverged(name)
        loss = {"loss": logs["loss"]} if "loss" in logs else {}
        epochs = int(self._params.get("epochs") or 0) or None
        line = json.dumps({"epoch": self._epoch, "epochs": epochs, **loss, "metrics": self._metrics})
        # Written over the old line, as replacing a file makes some file systems wait for the disk.
        with open(os.open(os.path.join(self._folder, LATEST), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(f"{line}\n")


def _restored_epoch(callbacks: Any) -> int | None:
    """The epoch whose weights EarlyStopping has put back. Releases differ in when it does, so the weights are asked."""
    for each in callbacks.callbacks:
        if getattr(each, "restore_best_weights", False) and getattr(each, "best_weights", None):
            pairs = zip(each.best_weights, callbacks.model.get_weights())
            if hasattr(each, "best_epoch") and all(sys.modules["numpy"].array_equal(*pair) for pair in pairs):
                return int(each.best_epoch) + 1
    return None


def about_slow_input(seconds: float, fetches: int, waited_s: float) -> str | None:
    if seconds < SLOW_INPUT_AFTER_S or waited_s < max(seconds / 2, fetches * SLOW_FETCH_S):
        return None
    return (
        f"`fit` waits for input {waited_s / seconds:.0%} of the time\n"
        "  fix: give a dataset's `map` num_parallel_calls=tf.data.AUTOTUNE, and end it with "
        ".prefetch(tf.data.AUTOTUNE); give a PyDataset workers=4; or prepare the data once, before training"
    )


def speed_of(readings: list[Reading]) -> dict[str, float | None]:
    """The first step traces the function and validation follows the last, so neither is timed."""
    if len(readings) > 1 and readings[-1].step - readings[-2].step > 1:
        readings = readings[:-1]  # With steps_per_execution, the last call may have run fewer steps than Keras counts.
    if len(readings) < 2:
        return {}
    steps, seconds, fetches, fetching_s = (last - first for first, last in zip(readings[0], readings[-1]))
    if steps <= 0 or seconds <= 0:
        return {}
    # If some batches were fetched inside the step's graph, the others' time would understate the wait.
    return {"steps_per_second": steps / seconds, "input_wait": fetching_s / seconds if fetches >= steps else None}


def _numbers(logs: Mapping[str, Any]) -> dict[str, float | None]:
    """The scalars. None stands for one that is not finite, which JSON cannot hold."""
    found: dict[str, float | None] = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            found.update(_numbers(value))
        elif len(getattr(value, "shape", ())) == 0 and not isinstance(value, (str, bytes)):
            with contextlib.suppress(TypeError, ValueError):
                found[str(name)] = float(value) if math.isfinite(float(value)) else None
    return dict(list(found.items())[:MAX_METRICS])


def _append(folder: str, fit: str, **fields: object) -> None:
    path = os.path.join(folder, FITS)
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as log:
        if os.fstat(log.fileno()).st_size < MAX_FITS_BYTES:
            log.write(json.dumps({"fit": fit, **fields}).encode() + b"\n")


@contextlib.contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        debug(f"progress is not recorded: {error!r}")


def _begin(package: str, job: Job, deliver: Callable[..., object], callbacks: object, logs: object) -> object:
    with _never_failing():
        assert job.plan.progress_dir
        history_class = sys.modules[package].callbacks.History
        job.state(_Fits).by_callbacks[callbacks] = _Fit(job, job.plan.progress_dir, callbacks, history_class)
    return deliver(callbacks, logs)


def _after(tell: Callable[..., None]) -> Callable[..., object]:
    def handler(job: Job, deliver: Callable[..., object], callbacks: object, *arguments: object) -> object:
        returned = deliver(callbacks, *arguments)
        with _never_failing():
            if fit := job.state(_Fits).by_callbacks.get(callbacks):
                tell(fit, callbacks, *arguments)
        return returned

    return handler


def _begin_step(job: Job, deliver: Callable[..., object], callbacks: object, step: int, logs: object) -> object:
    returned, fits = deliver(callbacks, step, logs), job.state(_Fits)
    with _never_failing():
        if fit := fits.by_callbacks.get(callbacks):
            fit.begin_step(step)
            fits.stepping[threading.get_ident()] = fit
    return returned


def _end_step(job: Job, deliver: Callable[..., object], callbacks: object, step: int, logs: Any) -> object:
    with _never_failing():
        fits = job.state(_Fits)
        fits.stepping.pop(threading.get_ident(), None)
        if fit := fits.by_callbacks.get(callbacks):
            fit.end_step(step, logs)
    return deliver(callbacks, step, logs)


def _end_epoch(job: Job, deliver: Callable[..., object], callbacks: object, epoch: int, logs: Any) -> object:
    fit, lengths = None, {}
    with _never_failing():
        if fit := job.state(_Fits).by_callbacks.get(callbacks):
            lengths = {name: len(values) for name, values in fit.history().items()}
    returned = deliver(callbacks, epoch, logs)
    with _never_failing():
        if fit:
            fit.end_epoch(logs, lengths)
    return returned


def fetch_timed(job: Job, fetch: Callable[[Source], Fetched], source: Source) -> Fetched:
    """Where the fetch is part of the step's graph, this runs only as that is traced, and the wait stays unknown."""
    start = time.monotonic()
    batch = fetch(source)
    fit = job.state(_Fits).stepping.get(threading.get_ident())
    if fit and sys.modules["tensorflow"].executing_eagerly():
        fit.fetches += 1
        fit.fetching_s += time.monotonic() - start
    return batch


def _is_recorded(plan: Handoff) -> bool:
    return bool(plan.progress_dir) and not plan.repeats_fits


INPUT_WAIT = Feature(
    "the record of `fit`'s wait for input",
    _is_recorded,
    tuple(Patch(target, fetch_timed) for target in FETCHES),
    required=lambda plan: False,
)


def _feature(*patches: Patch) -> Feature:
    return Feature("the record of `fit`'s progress", _is_recorded, patches, required=lambda _: False)


@functools.lru_cache(maxsize=None)
def of_training(package: str) -> Feature:
    """Apply this before the checkpoints' patches, so that it doesn't see the steps that a resume skips."""
    return _feature(
        Patch(event(package, "train_batch", "begin"), _begin_step),
        Patch(event(package, "train_batch", "end"), _end_step),
        Patch(event(package, "epoch", "end"), _end_epoch),
    )


@functools.lru_cache(maxsize=None)
def of_every_fit(package: str) -> Feature:
    """Apply this after the checkpoints' patches, so that it also sees a fit that an earlier run has finished."""
    return _feature(
        Patch(event(package, "train", "begin"), functools.partial(_begin, package)),
        Patch(event(package, "epoch", "begin"), _after(lambda fit, _, epoch, __: fit.begin_epoch(epoch))),
        Patch(event(package, "train", "end"), _after(lambda fit, callbacks, _: fit.end(callbacks))),
    )
