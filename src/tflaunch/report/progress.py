"""Reading what a job's processes have written about their fits."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from tflaunch.protocol.progress import DIVERGED, FITS, LATEST, MAX_FITS_BYTES, TESTS
from tflaunch.report.model import Epoch, FitRecord, MeasuredTest, Metrics, Resume

MAX_EPOCHS = 1000


class Latest(Struct, frozen=True):
    epoch: int | None = None
    epochs: int | None = None
    # None is not finite.
    loss: float | msgspec.UnsetType | None = msgspec.UNSET
    metrics: Metrics = {}

    @property
    def loss_or_nan(self) -> float | None:
        """None is not known."""
        return None if self.loss is msgspec.UNSET else math.nan if self.loss is None else self.loss


class _End(Struct, frozen=True):
    speeds: tuple[float, ...]
    steady_steps: int
    peak_mib: float | None
    restored_epoch: int | None = None


class _Event(Struct, frozen=True):
    fit: str
    model: str | None = None
    # Its name, and which time it ran.
    test: tuple[str, str] | None = None
    end: _End | None = None
    epoch: Epoch | None = None
    restored: tuple[Epoch, ...] = ()
    resume: Resume | None = None


def read_latest(folder: Path) -> Latest:
    with contextlib.suppress(OSError, ValueError), (folder / LATEST).open("rb") as file:
        return msgspec.json.decode(file.readline(), type=Latest)
    return Latest()


def read_diverged(folder: Path) -> str | None:
    with contextlib.suppress(OSError):
        return (folder / DIVERGED).read_text(errors="replace") or None
    return None


def read_tests(folder: Path) -> tuple[MeasuredTest, ...]:
    with contextlib.suppress(OSError, ValueError):
        return tuple(msgspec.json.Decoder(MeasuredTest).decode_lines((folder / TESTS).read_bytes()))
    return ()


def read_fits(folder: Path, earlier: Sequence[FitRecord]) -> tuple[tuple[FitRecord, ...], list[str]]:
    """The fits, and notes on what is left out. `earlier` are those of the run that this one may have resumed."""
    try:
        log = (folder / FITS).read_bytes()
    except OSError:
        return (), []
    events: dict[str, list[_Event]] = defaultdict(list)
    decoder = msgspec.json.Decoder(_Event)
    for line in log.splitlines():
        with contextlib.suppress(ValueError):  # The last one may be half written.
            event = decoder.decode(line)
            events[event.fit].append(event)
    notes = [f"the curves end early, at {MAX_FITS_BYTES >> 20} MiB of metrics"] if len(log) >= MAX_FITS_BYTES else []
    # How often a shared fixture is set up depends on the workers, so only the first time counts.
    turns: dict[str, str] = {}
    kept = [each for each in events.values() if not (test := each[0].test) or turns.setdefault(*test) == test[1]]
    return tuple(_fit_from(each, earlier) for each in kept), notes


def _fit_from(events: Sequence[_Event], earlier: Sequence[FitRecord]) -> FitRecord:
    fit = FitRecord(model=events[0].model or "", test=events[0].test[0] if events[0].test else None)
    for event in events:
        if event.end:
            fit = replace(fit, **asdict(event.end))
        if event.resume:
            # Two fits may begin alike.
            before = max([fit, *earlier], key=functools.partial(_agreement, event.restored))
            # The earlier record has more about those epochs than the checkpoint: their speed, and earlier resumes.
            known = {epoch.epoch: epoch for epoch in before.epochs}
            resumes = [each for each in before.resumes if each < event.resume]
            restored = tuple(known.get(epoch.epoch, epoch) for epoch in event.restored)
            fit = replace(fit, epochs=restored, resumes=(*resumes, event.resume))
    epochs = [*fit.epochs, *(event.epoch for event in events if event.epoch)]
    stride = max(1, math.ceil(len(epochs) / MAX_EPOCHS))
    numbers = {fit.restored_epoch, *(each.epoch for each in epochs[::-stride])}
    return replace(fit, epochs=tuple(each for each in epochs if each.epoch in numbers))


def _agreement(restored: Sequence[Epoch], fit: FitRecord) -> int:
    """How many values show that the checkpoint came from this fit. Any run may have left the record."""
    metrics = {epoch.epoch: epoch.metrics for epoch in restored}
    pairs = [
        (value, metrics[epoch.epoch][name])
        for epoch in fit.epochs
        for name, value in epoch.metrics.items()
        if name in metrics.get(epoch.epoch, ())
    ]
    return len(pairs) if all(ours == theirs for ours, theirs in pairs) else 0
