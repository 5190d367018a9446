"""The record of a job that could not start, which is when a CI job's artifact is needed most."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from tflaunch.protocol.errors import TflaunchError
from tflaunch.protocol.files import expand_path
from tflaunch.protocol.version import __version__
from tflaunch.report.files import add_step_summary, write_record
from tflaunch.report.model import RunRecord
from tflaunch.report.page import html_page
from tflaunch.report.redact import Redactor
from tflaunch.report.summary import markdown_summary
from tflaunch.spec.load import LoadedSpec
from tflaunch.spec.section import as_document


def record_refusal(loaded: LoadedSpec, command: list[str], error: TflaunchError) -> None:
    """An earlier run's record is never replaced by this one: it says more, and `report.expect` may name it."""
    folder = loaded.spec.report.dir and Path(expand_path(loaded.spec.report.dir))
    with contextlib.suppress(OSError, UnicodeError):
        if folder and not (folder / "run.json").exists():
            record = _record(loaded, command, error)
            write_record(folder, record, html_page(record))
            add_step_summary(markdown_summary(record), os.environ)


def _record(loaded: LoadedSpec, command: list[str], error: TflaunchError) -> RunRecord:
    redact = Redactor({**os.environ, **loaded.spec.env}, loaded.spec.deploy.secrets)
    return RunRecord(
        command=redact.command(command),
        status=error.status,
        started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        machine=os.uname().nodename,
        spec=redact.document({key: value for key, value in as_document(loaded.spec).items() if key != "deploy"}),
        spec_source=redact.document(loaded.source),
        profile=redact.document(loaded.profile),
        strategy="none",
        seed=loaded.spec.runtime.seed,
        driver_version=None,
        cuda_version=None,
        versions={"tflaunch": __version__},
        environment={},
        notes=(redact.text(f"The job did not start: {error}"),),
    )
