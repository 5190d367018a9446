"""A sweep whose trials are jobs of a cluster: their logs and events, and the same results as at home."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from tflaunch.places.copies import backup_name
from tflaunch.places.place import Ending, Status, Ticket, utc_seconds
from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.messages import say
from tflaunch.report.files import read_record
from tflaunch.report.results import Result, State, tally
from tflaunch.report.table import one_line
from tflaunch.spec.sweep import Sweep
from tflaunch.sweep.folder import IDENTITY, LOG, PAGE, RESULTS_CSV, RESULTS_JSON
from tflaunch.sweep.result_files import where_results_are, write_result_files

CLOCK_SKEW_S = 2


class Trials:
    def __init__(self, ticket: Ticket, root: Path, *, quiet: bool) -> None:
        self._ticket, self._quiet, self._sweep = ticket, quiet, Sweep(over=ticket.over)
        self.path = Path(expand_path(ticket.results or "", root))
        self._seen: dict[int, Ending] = {}
        self._last_lines: dict[int, bytes] = {}

    def check(self) -> None:
        if (self.path / IDENTITY).exists():
            cause = f"{os.path.relpath(self.path)} has a sweep that was run without --on"
            raise SpecError(cause, "give this one another folder with --report DIR")

    def set_earlier_results_aside(self) -> None:
        for path in filter(Path.exists, (self.path / name for name in (RESULTS_CSV, RESULTS_JSON, PAGE))):
            path.rename(backup_name(path))

    def write(self, trial: int | None, line: bytes, stream: int) -> None:
        """A place gives each trial's output from its start."""
        assert trial is not None
        log = self._folder_of(trial) / LOG
        with contextlib.suppress(OSError):
            log.parent.mkdir(0o700, parents=True, exist_ok=True)
            with log.open("ab" if trial in self._last_lines else "wb") as file:
                file.write(line)
        self._last_lines[trial] = line.strip() or self._last_lines.get(trial, b"")

    def watch(self, status: Status) -> None:
        for number, ending in sorted((status.trials or {}).items()):
            if self._seen.get(number) == ending or ending.state == "waiting":
                continue
            self._seen[number] = ending
            title = f"trial {number} ({one_line(self._sweep.trial(number).title)})"
            if ending.state == "failed":
                last_line = one_line(self._last_lines.get(number, b"")[-200:].decode(errors="replace"))
                log = os.path.relpath(self._folder_of(number) / LOG)
                say(f"{title} failed with status {ending.exit_code}; see {log}\n  {last_line}".rstrip())
            elif not self._quiet:
                say(f"{title} {'starts' if ending.state == 'running' else ending.state}")

    def conclude(self, status: Status, environ: dict[str, str]) -> list[Result]:
        results = [self._result(number, status) for number in range(self._sweep.size)]
        self.path.mkdir(parents=True, exist_ok=True)
        write_result_files(self.path, self._ticket.command, results, environ)
        if not self._quiet:
            say(f"{tally(results)}; {where_results_are(self.path)}")
        return results

    def _folder_of(self, trial: int) -> Path:
        return self.path / self._sweep.trial(trial).folder

    def _result(self, number: int, status: Status) -> Result:
        record, ending = read_record(self._folder_of(number)), (status.trials or {}).get(number)
        # A trial that has not started may have the record of an earlier sweep.
        if record and utc_seconds(record.started) < int(status.submitted) - CLOCK_SKEW_S:
            record = None
        code = ending.exit_code if ending and ending.exit_code is not None else record.status if record else None
        state: State
        if ending and ending.state in ("succeeded", "failed", "stopped", "running"):
            state = ending.state
        elif not record:
            state = "not started"
        elif code is None or status.state != "ended":
            state = "stopped"
        else:
            state = "failed" if code else "succeeded"
        epochs = [fit.final_epoch for fit in record.fits if fit.epochs] if record else []
        return Result(
            trial=number,
            values=self._sweep.trial(number).values,
            state=state,
            status=code,
            seconds=record.seconds if record else 0.0,
            epoch=epochs[-1] if epochs else None,
            metrics=record.metrics if record else {},
            diverged=bool(record and record.diverged),
        )
