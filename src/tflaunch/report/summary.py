"""A record in words, for the page and for GitHub's step summary."""

from __future__ import annotations

import re
import shlex
import signal
import statistics
from collections import Counter
from collections.abc import Iterable

from tflaunch.protocol.messages import duration
from tflaunch.report.model import FitRecord, GpuRecord, RunRecord

# GitHub rejects a step's summary above 1 MiB, and other programs write to it too.
MAX_CELL_CHARACTERS = 1000


def mib(size: int | None) -> str:
    return "unknown" if size is None else f"{size:,} MiB"


def number(metric: float | None) -> str:
    return "nan" if metric is None else f"{metric:.5g}"


def epoch_of(epoch: int | None, epochs: int | None) -> str:
    return f"{epoch}/{epochs or '?'}" if epoch else ""


def outcome(record: RunRecord) -> str:
    status, took = record.status, duration(record.seconds)
    if status is None:
        return f"Unfinished after {took}"
    if name := next((each.name for each in signal.Signals if each + 128 == status), None):
        return f"Stopped by {name} after {took}"
    if record.baseline_problems:
        return f"Did not pass the baseline, with status {status} after {took}"
    if status:
        return f"Failed with status {status} after {took}"
    return f"Ended in {took} with a loss that is not finite" if record.diverged else f"Succeeded in {took}"


def gpu_models(names: Iterable[str]) -> str:
    return " and ".join(f"{count} x {name}" for name, count in sorted(Counter(names).items())) or "no GPU"


def remarks(record: RunRecord) -> list[str]:
    return [*filter(None, [record.diverged, _idle_gpus(record)]), *record.notes]


def _idle_gpus(record: RunRecord) -> str | None:
    idle = [gpu for gpu in record.gpus if gpu.idle]
    if not idle:
        return None
    if len(idle) == len(record.gpus):
        advice = "The job may have computed on the CPU, or waited for its input; `tflaunch run --trace` shows which."
    elif record.strategy in ("mirrored", "multi_worker"):
        advice = "Only Keras fit is distributed for you: use tflaunch.strategy() in other loops, or ask for fewer GPUs."
    else:
        advice = "Set `strategy: mirrored`, or ask for fewer GPUs."
    return f"{', '.join(gpu.title for gpu in idle)} sat idle. {advice}"


def gpu_figures(gpu: GpuRecord) -> dict[str, str]:
    limit = gpu.limit_mib and gpu.limit_mib * len(gpu.devices)
    return {
        "Device": ", ".join(gpu.devices) + (f" of worker {gpu.worker}" if gpu.worker else ""),
        "Job's peak memory": mib(gpu.peak_memory_mib),
        "Limit": mib(limit) if limit else "none",
        "Total memory": mib(gpu.memory_total_mib),
        "Mean use": "unknown" if gpu.mean_utilization is None else f"{gpu.mean_utilization:.0f}%",
    }


def fit_figures(fit: FitRecord) -> dict[str, str]:
    speeds = fit.known_speeds
    figures = {
        "Epochs": str(fit.last_epoch or "none finished"),
        "Steps a second": f"{statistics.median(speeds):.4g}" if speeds else "unknown",
        "Waiting for input": "unknown" if fit.input_wait is None else f"{fit.input_wait:.0%} of the time",
    }
    if fit.restored_epoch:
        figures["Weights restored from"] = f"epoch {fit.restored_epoch}"
    stops = [
        f"at step {each.steps} of epoch {each.epochs + 1}" if each.steps else f"after epoch {each.epochs}"
        for each in fit.resumes
    ]
    return figures | ({"Stopped and resumed (dashed)": "; ".join(stops)} if stops else {})


def run_figures(record: RunRecord) -> dict[str, str]:
    trial = {f"Trial {record.trial.number}": record.trial.title} if record.trial else {}
    code = {}
    if commit := record.commit:
        code["Commit"] = commit.id[:12] + {True: "", False: ", with changes", None: ", not compared"}[commit.clean]
    if image := record.image:
        code["Image"] = (image.id or "").removeprefix("sha256:")[:12] or image.name or f"content {image.content_id:.12}"
    return trial | {
        "Started": record.started,
        "Machine": record.machine,
        **code,
        "Spec": (record.spec_source or "none") + (f", profile {record.profile}" if record.profile else ""),
        "Strategy": record.strategy,
        "Seed": "not set" if record.seed is None else str(record.seed),
        "Driver": record.driver_version or "none",
        "Peak host memory": mib(record.peak_host_memory_mib),
    }


def markdown_summary(record: RunRecord) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    facts = {"Command": shlex.join(record.command), **run_figures(record), "Versions": versions}
    if record.metrics:
        facts["Final metrics"] = ", ".join(f"{name} {number(value)}" for name, value in record.metrics.items())
    blocks = [f"### tflaunch: {outcome(record)}", *(f"> {markdown_text(remark)}" for remark in remarks(record))]
    if record.gpus:
        rows = [[gpu.title, *gpu_figures(gpu).values()] for gpu in record.gpus]
        blocks.append(markdown_table(["GPU", *gpu_figures(record.gpus[0])], rows))
    blocks.append(markdown_table(["Run", ""], [list(fact) for fact in facts.items()]))
    return "\n" + "\n\n".join(blocks) + "\n"


def markdown_table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *([markdown_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_text(text: str) -> str:
    """Markdown that shows `text` and means nothing else."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text[:MAX_CELL_CHARACTERS].split()))
