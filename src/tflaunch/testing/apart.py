"""Running some of the tests in another pytest, whose reports become this one's."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

ERRAND_VARIABLE = "TFLAUNCH_TEST_ERRAND"
SHOWN_OUTPUT_BYTES = 6000


class Errand(NamedTuple):
    """The tests marked with this number of `gpus` that are not `done`."""

    gpus: int
    done: list[str]
    only: list[str] | None

    def includes(self, test: str, gpus: int | None) -> bool:
        return gpus == self.gpus and test not in self.done and (self.only is None or test in self.only)


class Reporter:
    """The other pytest's side: it sends what happens to `pipe`."""

    def __init__(self, pipe: int) -> None:
        os.set_inheritable(pipe, False)
        self._pipe = pipe

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config
        config.option.lf = False  # The main process has chosen by it, and `only` is its choice.

    def pytest_runtest_logstart(self, nodeid: str, location: object) -> None:
        self._send("start", {"nodeid": nodeid, "location": location})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._send("report", self._config.hook.pytest_report_to_serializable(config=self._config, report=report))

    def pytest_runtest_logfinish(self, nodeid: str, location: object) -> None:
        self._send("finish", {"nodeid": nodeid, "location": location})

    def pytest_warning_recorded(self, warning_message: Any, when: str, nodeid: str) -> None:
        if when == "runtest":  # The main process has given the others itself.
            text = f"{warning_message.category.__name__}: {warning_message.message}"
            self._send("warning", [nodeid, text, warning_message.filename, warning_message.lineno])

    def _send(self, kind: str, content: object) -> None:
        with open(self._pipe, "w", closefd=False) as pipe:
            print(json.dumps([kind, content], default=str), file=pipe)


def take_errand(config: pytest.Config) -> Errand | None:
    if not (path := os.environ.pop(ERRAND_VARIABLE, None)):
        return None
    fields, pipe = json.loads(Path(path).read_text())
    config.pluginmanager.register(Reporter(pipe), "tflaunch.testing.reporter")
    return Errand(*fields)


def run(session: pytest.Session, count: int, tests: Sequence[str], variables: Mapping[str, str]) -> None:
    """A test that ends its process fails, and another process takes the rest. No test is left without a report."""
    done: list[str] = []
    errand = Errand(count, done, list(tests) if session.config.getoption("lf", False) else None)
    while (left := [test for test in tests if test not in done]) and not (session.shouldfail or session.shouldstop):
        with tempfile.TemporaryDirectory(prefix="tflaunch-tests-") as folder:
            unfinished = _relay(session.config, Path(folder), errand, variables)
            output = Path(folder, "output").read_bytes()[-SHOWN_OUTPUT_BYTES:].decode(errors="replace")
        if session.shouldfail or session.shouldstop:
            return
        cause = "ended abruptly" if unfinished else "did not run this test"
        # Only a crash within a test leaves hope that another process gets further.
        not_run = [] if unfinished in left else [test for test in left if test not in done]
        for test in [*filter(None, [unfinished]), *not_run]:
            _fail(session.config, test, f"the pytest for the tests marked gpus({count}) {cause}:\n{output}")
            done.append(test)


def _relay(config: pytest.Config, folder: Path, errand: Errand, variables: Mapping[str, str]) -> str | None:
    """Adds to `errand.done`. Returns the test in which the process crashed, or a name for its crash outside one."""
    running = None
    for kind, content in _events(config, folder, errand, variables):
        if kind == "report":
            report = config.hook.pytest_report_from_serializable(config=config, data=content)
            # JSON has made lists of the tuples that pytest counts on.
            report.location = tuple(report.location)
            report.longrepr = tuple(report.longrepr) if isinstance(report.longrepr, list) else report.longrepr
            config.hook.pytest_runtest_logreport(report=report)
        elif kind == "exit":
            # Status 1 may be only that this part of the tests does not reach --cov-fail-under.
            if content not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
                running = running or f"gpus({errand.gpus})::exit"
        elif kind == "warning":
            _warn(config, *content)
        elif kind == "start":
            running = content["nodeid"]
            config.hook.pytest_runtest_logstart(nodeid=running, location=tuple(content["location"]))
        else:
            running = None
            errand.done.append(content["nodeid"])
            config.hook.pytest_runtest_logfinish(nodeid=content["nodeid"], location=tuple(content["location"]))
    return running


def _events(
    config: pytest.Config, folder: Path, errand: Errand, variables: Mapping[str, str]
) -> Iterator[tuple[str, Any]]:
    reader, writer = os.pipe()
    (folder / "errand").write_text(json.dumps([errand, writer]))
    environ = {**os.environ, **variables, ERRAND_VARIABLE: str(folder / "errand")}
    added = ["--continue-on-collection-errors"]
    if config.option.basetemp:  # Each pytest empties its own.
        added += [f"--basetemp={config.option.basetemp}-gpus-{errand.gpus}"]
    if hasattr(config.option, "numprocesses"):
        added += ["--numprocesses=0"]
    if hasattr(config.option, "cov_append"):  # Or it would erase the coverage of the other tests.
        added += ["--cov-append"]
    arguments = list(config.invocation_params.args)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    command = [sys.executable, "-m", "pytest", *arguments[:end], *added, *arguments[end:]]
    is_interactive = config.getoption("capture") == "no" or config.getoption("usepdb") or config.getoption("trace")
    with open(folder / "output", "wb") as log, open(reader) as pipe:
        output = None if is_interactive else log
        folder_of_run = config.invocation_params.dir
        child = subprocess.Popen(
            command, cwd=folder_of_run, env=environ, stdout=output, stderr=output, pass_fds=[writer]
        )
        os.close(writer)
        try:
            yield from (json.loads(line) for line in pipe if line.endswith("\n"))
            yield "exit", child.wait()
        finally:
            child.terminate()


def _warn(config: pytest.Config, test: str, text: str, filename: str, line: int) -> None:
    message = warnings.WarningMessage(text, Warning, filename, line)
    details = {"warning_message": message, "when": "runtest", "nodeid": test, "location": None}
    config.hook.pytest_warning_recorded.call_historic(kwargs=details)


def _fail(config: pytest.Config, test: str, text: str) -> None:
    location = (test.partition("::")[0], None, test.partition("::")[2])
    config.hook.pytest_runtest_logreport(report=pytest.TestReport(test, location, {}, "failed", text, "call"))
    config.hook.pytest_runtest_logreport(report=pytest.TestReport(test, location, {}, "passed", None, "teardown"))
    config.hook.pytest_runtest_logfinish(nodeid=test, location=location)
