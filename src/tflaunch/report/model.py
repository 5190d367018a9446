"""The format of run.json. Keys may be added; one that changes its meaning needs a new `version`."""

from __future__ import annotations

import statistics
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tflaunch.protocol.progress import LOSSES
from tflaunch.spec.sweep import Trial

# None is a value that was not finite.
Metrics = dict[str, float | None]


class Point(Struct, frozen=True, array_like=True):
    """The whole GPU, whoever uses it. None is a figure that the driver did not give."""

    seconds: float
    memory_mib: int | None
    utilization: float | None


class GpuRecord(Struct, frozen=True, kw_only=True):
    label: str
    uuid: str
    name: str
    worker: int
    devices: tuple[str, ...]
    compute_capability: str | None
    memory_total_mib: int | None
    limit_mib: int | None
    peak_memory_mib: int | None
    # "card": the job's processes could not be told apart, so the peak is the largest rise of the GPU's memory.
    peak_measured_by: Literal["process", "card"]
    mean_utilization: float | None
    idle: bool
    history: tuple[Point, ...]

    @property
    def title(self) -> str:
        return f"GPU {self.label} ({self.name})"


class Epoch(Struct, frozen=True):
    # From 1, as Keras prints it.
    epoch: int
    metrics: Metrics
    steps_per_second: float | None = None
    # The share of the steps' time that went to fetching batches.
    input_wait: float | None = None
    steps: Annotated[int, Meta(gt=0)] | None = None
    # With its validation and callbacks.
    seconds: Annotated[float, Meta(gt=0)] | None = None


class Resume(Struct, frozen=True, order=True):
    """How much of a fit had been done where it went on from a checkpoint."""

    epochs: int
    steps: int = 0
    steps_per_epoch: int | None = None

    @property
    def position(self) -> float:
        """In epochs."""
        return self.epochs + (self.steps / self.steps_per_epoch if self.steps_per_epoch else 0)


class FitRecord(Struct, frozen=True, kw_only=True):
    model: str
    epochs: tuple[Epoch, ...] = ()
    resumes: tuple[Resume, ...] = ()
    # The id of the pytest test that it ran in.
    test: str | None = None
    # Steps a second in equal stretches of its steady steps.
    speeds: tuple[Annotated[float, Meta(gt=0)], ...] = ()
    steady_steps: int = 0
    # The most that TensorFlow had used of any one GPU by the fit's end.
    peak_mib: float | None = None
    # The epoch whose weights EarlyStopping put back at the end.
    restored_epoch: int | None = None

    @property
    def known_speeds(self) -> tuple[float, ...]:
        """A fit that has not ended, or one recorded by 0.2.0, has only those of its epochs."""
        return self.speeds or tuple(epoch.steps_per_second for epoch in self.epochs if epoch.steps_per_second)

    @property
    def steps_per_epoch(self) -> int | None:
        counts = [epoch.steps for epoch in self.epochs if epoch.steps]
        return statistics.median_low(counts) if counts else None

    @property
    def final_metrics(self) -> Metrics:
        """Those of the weights that it ended with. With validation_freq, some are from an earlier epoch."""
        until = self.final_epoch or 0
        return {name: value for each in self.epochs if each.epoch <= until for name, value in each.metrics.items()}

    @property
    def final_epoch(self) -> int | None:
        return self.restored_epoch or self.last_epoch

    @property
    def last_epoch(self) -> int | None:
        return self.epochs[-1].epoch if self.epochs else None

    @property
    def input_wait(self) -> float | None:
        waits = [epoch.input_wait for epoch in self.epochs if epoch.input_wait is not None]
        return statistics.median(waits) if waits else None

    def curve(self, metric: str) -> list[tuple[int, float | None]]:
        return [(each.epoch, each.metrics[metric]) for each in self.epochs if metric in each.metrics]


class MeasuredTest(Struct, frozen=True):
    """The GPU memory that a pytest test added at most, and still held at its end."""

    name: str
    peak_mib: float
    left_mib: float


class Commit(Struct, frozen=True):
    id: str
    # No tracked file differs from it, and there is no new Python file. None if that could not be learnt.
    clean: bool | None = None


class Image(Struct, frozen=True):
    """Each is None where the job could not learn it."""

    name: str | None
    # The engine's.
    id: str | None
    # The hash of its packages and code that tflaunch's build left in it.
    content_id: str | None


class RunRecord(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    command: list[str]
    # None while the job runs, and for good if tflaunch itself was killed.
    status: int | None = None
    started: str
    seconds: float = 0.0
    machine: str
    cpu: str | None = None
    spec: dict[str, Any]
    spec_source: str | None
    profile: str | None
    strategy: str
    seed: int | None
    driver_version: str | None = None
    cuda_version: str | None
    versions: dict[str, str] = {}
    packages: dict[str, str] = {}
    commit: Commit | None = None
    image: Image | None = None
    environment: dict[str, str]
    peak_host_memory_mib: int | None = None
    notes: tuple[str, ...] = ()
    gpus: tuple[GpuRecord, ...] = ()
    trial: Trial | None = None
    fits: tuple[FitRecord, ...] = ()
    # Of the last epoch that any fit finished, or of the one whose weights it then restored.
    metrics: Metrics = {}
    # Where a loss first was not finite.
    diverged: str | None = None
    tests: tuple[MeasuredTest, ...] = ()
    # Why the job, which itself succeeded, did not pass `report.baseline`.
    baseline_problems: tuple[str, ...] = ()

    @property
    def job_succeeded(self) -> bool:
        return self.status == 0 or bool(self.baseline_problems)

    @property
    def has_diverged(self) -> bool:
        """Outside a test, which may make a NaN on purpose."""
        return bool(self.diverged) or any(
            fit.final_metrics.get(loss, 0) is None for fit in self.fits if not fit.test for loss in LOSSES
        )

    @property
    def has_tests(self) -> bool:
        return bool(self.tests) or any(fit.test for fit in self.fits)
