"""Keeping the record of a job while it runs. Nothing that goes wrong here may reach the job."""

from __future__ import annotations

import contextlib
import os
import queue
import re
import resource
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tflaunch.host.image import IMAGE_ID_VARIABLE, IMAGE_VARIABLE, this_image
from tflaunch.host.model import Host
from tflaunch.plan.model import Plan
from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.handoff import read_handoff
from tflaunch.protocol.messages import duration, say
from tflaunch.protocol.progress import FITS
from tflaunch.protocol.software import decisive, logged_versions
from tflaunch.protocol.version import __version__
from tflaunch.report import sampler
from tflaunch.report.commit import CommitReader
from tflaunch.report.comparison.compare import NO_BASELINE, compare
from tflaunch.report.comparison.model import Comparison
from tflaunch.report.comparison.text import as_markdown
from tflaunch.report.files import add_step_summary, read_record, write_record
from tflaunch.report.history import History
from tflaunch.report.model import FitRecord, Image, RunRecord
from tflaunch.report.page import html_page
from tflaunch.report.progress import read_diverged, read_fits, read_latest, read_tests
from tflaunch.report.redact import Redactor
from tflaunch.report.summary import markdown_summary
from tflaunch.spec.load import LoadedSpec
from tflaunch.spec.section import as_document

# Terraform's variables also start with TF_.
RECORDED_VARIABLES = re.compile(
    r"(?!TF_(VAR|CLI|TOKEN)_)(CUDA|CUDNN|NVIDIA|NCCL|TF|XLA|KERAS|OMP)_.*"
    r"|LD_LIBRARY_PATH|PYTHONHASHSEED|GITHUB_SHA|CI_COMMIT_SHA|SLURM_JOB_ID"
)
# So that a job whose launcher is killed still leaves a recent record.
SAVE_EVERY_S = 30.0
FINISH_PATIENCE_S = 5.0
COMMIT_PATIENCE_S = 2.0
SILENCE_S = 5.0


class Recorder:
    """One thread does all the work, so that a disk that never answers holds up nobody else."""

    def __init__(
        self,
        directory: str,
        loaded: LoadedSpec,
        plan: Plan,
        host: Host,
        command: list[str],
        environ: Mapping[str, str],
        versions: dict[str, str] | None,
        versions_log: str | None,
        baseline: RunRecord | None,
    ) -> None:
        """Without `versions`, the record has those that the job's processes write to `versions_log`."""
        self._versions, self._versions_log = versions, versions_log
        self._baseline = baseline
        self._has_succeeded = False
        # Once a job that succeeded has been recorded. The comparison also needs a baseline.
        self.record: RunRecord | None = None
        self.comparison: Comparison | None = None
        self._directory = Path(directory)
        self._environ = {**environ, **plan.env}
        self._loaded, self._plan, self._host, self._command = loaded, plan, host, command
        used = {gpu.uuid: (gpu.memory_total_mib or 0) - (gpu.memory_free_mib or 0) for gpu in host.devices}
        self._histories = [History(gpu, used.get(gpu.uuid, 0)) for gpu in plan.gpus]
        # Each event has its time, and is a line of readings or the job's status.
        self._events: queue.SimpleQueue[tuple[float, bytes | int]] = queue.SimpleQueue()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._has_finished = self._sampler_has_died = False
        self._started = time.monotonic()
        self._last_reading = 0.0
        self._peak_mib: int | None = None
        self._warned: set[str] = set()
        self._earlier_fits: tuple[FitRecord, ...] = ()
        scripts = (os.path.dirname(word) for word in command if word.endswith(".py") and os.path.isfile(word))
        self._commits = CommitReader(os.path.abspath(next(scripts, "")), self._environ)
        handoff = read_handoff(environ)
        self._progress = Path(handoff.progress_dir) if handoff and handoff.progress_dir else None
        if self._progress:
            with self._never_failing("the fits' curves"):
                (self._progress / FITS).touch()

    def start(self) -> None:
        self._started = time.monotonic()
        if self._histories:
            with self._never_failing("the GPUs' history"):
                self._start_sampler()
        with self._never_failing("the report"):
            self._commits.thread.start()
            self._keeper.start()

    def finish(self, status: int, *, job_is_child: bool, has_succeeded: bool) -> None:
        self._has_succeeded = has_succeeded
        if job_is_child:
            self._peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
        self._has_finished = True
        self._events.put((self._elapsed(), status))
        if self._keeper.is_alive():
            self._keeper.join(FINISH_PATIENCE_S)
        if self._keeper.is_alive():
            say(f"warning: the report is unfinished: writing it took over {FINISH_PATIENCE_S:g}s")

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    @contextlib.contextmanager
    def _never_failing(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._warned:
                self._warned.add(what)
                say(f"warning: cannot write {what}: {getattr(error, 'strerror', None) or repr(error)}")

    def _start_sampler(self) -> None:
        lines = sampler.start([gpu.uuid for gpu in self._plan.gpus])

        def relay() -> None:
            with lines:
                for line in lines:
                    if self._has_finished:
                        return
                    if line.endswith(b"\n"):
                        self._events.put((self._elapsed(), line))
            self._sampler_has_died = not self._has_finished

        threading.Thread(target=relay, daemon=True).start()

    def _keep(self) -> None:
        with self._never_failing("the report"):
            record, next_save = self._describe(), 0.0
            if self._loaded.spec.checkpoint.dir and (earlier := read_record(self._directory)):
                self._earlier_fits = earlier.fits
            while True:
                if self._elapsed() >= next_save:
                    self._save(self._as_of(record, self._elapsed()))
                    next_save = self._elapsed() + SAVE_EVERY_S
                try:
                    seconds, event = self._events.get(timeout=max(0.0, next_save - self._elapsed()))
                except queue.Empty:
                    continue
                if isinstance(event, int):
                    break
                self._last_reading = seconds
                readings = msgspec.json.decode(event, type=list[sampler.Reading])
                for history, reading in zip(self._histories, readings, strict=True):
                    history.add(seconds, reading)
            self._commits.thread.join(COMMIT_PATIENCE_S)
            self._conclude(replace(self._as_of(record, seconds), status=event, peak_host_memory_mib=self._peak_mib))

    def _describe(self) -> RunRecord:
        spec = self._loaded.spec
        redact = Redactor(self._environ, spec.deploy.secrets)
        chosen = {name: value for name, value in sorted(self._environ.items()) if RECORDED_VARIABLES.fullmatch(name)}
        # `deploy` plays no part in a run, and its patches may hold anything.
        document = {key: value for key, value in as_document(spec).items() if key != "deploy"}
        trial = self._loaded.trial
        return RunRecord(
            trial=trial and replace(trial, values=redact.variables(trial.values)),
            command=redact.command(self._command),
            started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            machine=os.uname().nodename,
            cpu=_cpu_model(),
            spec=redact.document(document),
            spec_source=redact.document(self._loaded.source),
            profile=redact.document(self._loaded.profile),
            strategy=self._plan.strategy,
            seed=spec.runtime.seed,
            driver_version=self._host.driver_version,
            cuda_version=self._host.cuda_version,
            versions={},
            image=self._image(),
            environment=redact.variables(chosen),
            notes=tuple(map(redact.text, self._plan.warnings)),
        )

    def _image(self) -> Image | None:
        built, engines = this_image(), self._environ.get(IMAGE_ID_VARIABLE)
        name = self._loaded.spec.deploy.image if self._loaded.rendered else self._environ.get(IMAGE_VARIABLE)
        return Image(name, engines, built.content_id if built else None) if built or engines or name else None

    def _as_of(self, record: RunRecord, seconds: float) -> RunRecord:
        notes = [
            f"GPU {history.gpu.label} could not be read at {duration(when)}: {cause}"
            for history in self._histories
            for cause, when in history.faults.items()
        ]
        if self._histories and (self._sampler_has_died or seconds - self._last_reading > SILENCE_S):
            notes.append(f"the driver gave no readings after {duration(self._last_reading)}")
        seen = [self._versions] if self._versions else logged_versions(self._versions_log or os.devnull)
        if len(seen) > 1:
            notes.append("the job used several Python environments, so only the versions that they share are listed")
        first = seen[0] if seen else {"tflaunch": __version__}
        versions = {name: version for name, version in first.items() if all(each.get(name) == version for each in seen)}
        if self._progress:
            fits, left_out = read_fits(self._progress, self._earlier_fits)
            record, notes = replace(record, fits=fits, metrics=read_latest(self._progress).metrics), notes + left_out
            record = replace(record, tests=read_tests(self._progress), diverged=read_diverged(self._progress))
        packages = {name: version for name, version in versions.items() if name != "python"}
        record = replace(record, versions=decisive(versions), packages=packages, commit=self._commits.commit)
        gpus = tuple(history.record() for history in self._histories)
        return replace(record, seconds=round(seconds, 2), gpus=gpus, notes=(*record.notes, *notes))

    def _save(self, record: RunRecord) -> None:
        with self._never_failing(f"the report in {self._directory}"):
            write_record(self._directory, record, html_page(record, self._baseline, self.comparison))

    def _conclude(self, record: RunRecord) -> None:
        cluster = self._plan.cluster
        if self._baseline and self._has_succeeded:
            self.comparison = compare(self._baseline, record, self._loaded.spec.report.tolerance)
            record = replace(record, status=self.comparison.status, baseline_problems=self.comparison.problems)
        elif self._has_succeeded and self._loaded.spec.report.baseline and not (cluster and cluster.rank):
            record = replace(record, status=SpecError.status, baseline_problems=(NO_BASELINE,))
        self.record = record if self._has_succeeded else None
        self._save(record)
        with self._never_failing("GitHub's step summary"):
            beside = as_markdown(self.comparison) if self.comparison else ""
            add_step_summary(markdown_summary(record) + beside, self._environ)


def _cpu_model() -> str | None:
    with open("/proc/cpuinfo") as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
