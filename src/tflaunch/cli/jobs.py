from __future__ import annotations

import os
import shlex
import time
from operator import itemgetter

import click

from tflaunch.cli.options import place_options, print_json
from tflaunch.host.model import Host
from tflaunch.host.nvml import Query
from tflaunch.host.read import read_host
from tflaunch.jobs.listing import LIVE_STATES, Row, all_jobs, describe
from tflaunch.protocol.messages import duration
from tflaunch.report.summary import epoch_of, mib, number
from tflaunch.report.table import one_line, text_table
from tflaunch.spec.load import SpecOptions

RECENT_S, RECENT_JOBS = 86400, 10
DRIVER_PATIENCE_S = 5.0


@click.command("jobs")
@place_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("-a", "--all", "everything", is_flag=True, help="Show all of your ended jobs, not only the last ten.")
def command(on: str | None, options: SpecOptions, as_json: bool, everything: bool) -> None:
    """List the jobs that are running or waiting, on this machine or with --on.

    Your own jobs that ended recently are listed too.
    """
    rows = _rows_elsewhere(on, options, everything) if on else _rows_here(everything)
    if as_json:
        print_json(rows)
    elif rows:
        headings = ["Name", "Owner", "State", "GPUs", "Memory", "Time", "Epoch", "Loss", "Command"]
        shown_columns = itemgetter(0, 1, 2, 5, 8) if on else itemgetter(*range(len(headings)))
        click.echo(text_table(shown_columns(headings), [shown_columns(_cells(row)) for row in rows]))
        for row in (row for row in rows if row.reason):
            lines = (row.reason or "").splitlines()
            # Those behind the first usually wait for the same GPUs.
            shown = lines if on or row.queue_position == 1 else ["; ".join(lines[:2]) + ("; ..." if lines[2:] else "")]
            click.echo((f"{row.name} waits: " if row.state == "waiting" else f"{row.name}: ") + "\n  ".join(shown))
        for row in (row for row in rows if row.diverged):
            click.echo(one_line(f"{row.name}: {row.diverged}"))
    else:
        click.echo("No jobs.")


def _rows_here(everything: bool) -> list[Row]:
    jobs = all_jobs()
    live = [job for job in jobs if job.state in LIVE_STATES]
    ended = [job for job in jobs if job.state not in LIVE_STATES]
    if not everything:
        recent = [job for job in ended if job.entry and time.time() - job.entry.last_active < RECENT_S]
        # As in `logs`, a name stands for the latest job that had it.
        latest = {job.name: job for job in (*recent, *live) if job.entry}
        ended = [job for job in recent if latest[job.name] is job][-RECENT_JOBS:]
    query = Query(processes=True, driver_patience_s=DRIVER_PATIENCE_S)
    host = read_host(os.environ, query) if any(job.lease for job in live) else Host(gpus=())
    return [describe(job, live, host) for job in (*live, *ended)]


def _rows_elsewhere(on: str, options: SpecOptions, everything: bool) -> list[Row]:
    from tflaunch.cli.elsewhere import rows_on

    rows = rows_on(on, options)
    ended = [row for row in rows if row.state not in LIVE_STATES]
    return [*(row for row in rows if row.state in LIVE_STATES), *(ended if everything else ended[-RECENT_JOBS:])]


def _cells(row: Row) -> list[str]:
    return [
        row.name,
        row.owner,
        row.state + (f" (#{row.queue_position})" if row.queue_position else f" ({row.status})" if row.status else ""),
        ",".join(map(str, row.gpus)),
        mib(row.memory_mib) if row.gpus else "",
        duration(round(row.seconds)),
        epoch_of(row.epoch, row.epochs),
        "" if row.loss is None else number(row.loss),
        shlex.join(row.command or ()),
    ]
