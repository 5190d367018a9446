"""A sweep's progress on standard error: a line for each event and, at a terminal, a live table below them."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from tflaunch.jobs.entries import Entry
from tflaunch.protocol.messages import duration, say
from tflaunch.report.progress import read_latest
from tflaunch.report.results import tally
from tflaunch.report.summary import epoch_of, number
from tflaunch.report.table import one_line, text_table
from tflaunch.spec.sweep import Trial
from tflaunch.sweep.folder import SweepFolder

READ_BYTES = 1 << 16
MOST_WARNINGS = 10
REDRAW_S = 0.5
GPU_IN_BANNER = re.compile(r"^tflaunch: .*/GPU:.* = GPU (\S+) ", re.MULTILINE)
WARNING = re.compile(r"tflaunch: (warning: .*(?:\n  .*)*)")


class Started(Struct):
    """A trial that has a process."""

    number: int
    entry: Entry
    log: Path
    # Where this attempt's output begins.
    log_start: int
    resumes: bool
    # When it began to run; None while it waits.
    since: float | None = None
    gpus: str = ""
    was_stopped: bool = False

    def output(self, *, last: bool = False) -> str:
        with contextlib.suppress(OSError), self.log.open("rb") as log:
            log.seek(max(self.log_start, log.seek(0, os.SEEK_END) - READ_BYTES if last else 0))
            return log.read(READ_BYTES).decode(errors="replace")
        return ""


class Display:
    def __init__(self, folder: SweepFolder, *, quiet: bool) -> None:
        self._folder = folder
        self._quiet = quiet
        self._warnings: set[str] = set()
        self._next_redraw = 0.0
        self._live = None
        if not quiet and os.isatty(2):
            from rich.console import Console
            from rich.live import Live

            # No thread and no redirected stream, as each trial is a fork of this process.
            console = Console(stderr=True, markup=False, emoji=False, highlight=False)
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()

    def close(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    def refresh(self, trials: Iterable[Started]) -> None:
        if not self._live or time.monotonic() < self._next_redraw:
            return
        from rich.text import Text

        self._next_redraw = time.monotonic() + REDRAW_S
        headings = ["trial", *self._folder.sweep.over, "GPU", "time", "epoch", "loss"]
        text = f"{tally(self._folder.results)}\n{text_table(headings, list(map(self._row, trials)))}"
        with contextlib.suppress(OSError):  # The terminal may have gone.
            self._live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    def waiting(self, trial: Started) -> None:
        reason = trial.output().rpartition("tflaunch: ")[2].rstrip()
        self._say(f"trial {trial.number} is {reason}")

    def started(self, trial: Started) -> None:
        trial.gpus = ",".join(dict.fromkeys(GPU_IN_BANNER.findall(trial.output())))
        if not self._live or trial.resumes:
            where = f"GPU {trial.gpus}" if trial.gpus else "the CPU"
            self._say(f"{self._title(trial)} {'resumes from its checkpoint' if trial.resumes else 'starts'} on {where}")
        self._repeat_warnings(trial)

    def ended(self, trial: Started) -> None:
        self._repeat_warnings(trial)
        result = self._folder.results[trial.number]
        if result.state == "failed":
            last_line = one_line(trial.output(last=True).strip().rpartition("\n")[2][-200:])
            cause = f"status {result.status}; see {os.path.relpath(trial.log)}\n  {last_line}"
            self._say(f"{self._title(trial)} failed after {duration(result.seconds)} with {cause}", always=True)
        else:
            loss = f", loss {number(result.metrics['loss'])}" if "loss" in result.metrics else ""
            self._say(f"{self._title(trial)} {result.state} after {duration(result.seconds)}{loss}")

    def could_not_start(self, trial: Started) -> None:
        cause = trial.output(last=True).rpartition("tflaunch: error: ")[2].rstrip()
        self._say(f"error: trial {trial.number} could not start, so no more are tried: {cause}", always=True)

    def stopping(self, grace_s: float) -> None:
        self._say(f"stopping the trials; they are killed after {duration(grace_s)}, or at another Ctrl-C")

    def _repeat_warnings(self, trial: Started) -> None:
        """Each once. In the logs alone, nobody would see that part of the spec is not applied."""
        for warning in WARNING.findall(trial.output() + "\n" + trial.output(last=True)):
            if warning not in self._warnings and len(self._warnings) < MOST_WARNINGS:
                self._warnings.add(warning)
                self._say(f"trial {trial.number}: {warning}", always=True)

    def _title(self, trial: Started) -> str:
        return f"trial {trial.number} ({one_line(Trial(0, self._folder.results[trial.number].values).title)})"

    def _row(self, trial: Started) -> list[str]:
        latest = read_latest(trial.entry.progress)
        return [
            str(trial.number),
            *self._folder.results[trial.number].values.values(),
            trial.gpus,
            "waiting" if trial.since is None else duration(round(time.monotonic() - trial.since)),
            epoch_of(latest.epoch, latest.epochs),
            "" if latest.loss_or_nan is None else number(latest.loss_or_nan),
        ]

    def _say(self, text: str, *, always: bool = False) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.console.print(f"tflaunch: {text}", soft_wrap=True)
        elif always or not self._quiet:
            say(text)
