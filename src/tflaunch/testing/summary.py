"""The tests' GPU memory, gathered in the main process: for pytest's summary, and for the run's record."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

import pytest

from tflaunch.protocol.handoff import Handoff
from tflaunch.protocol.progress import TESTS
from tflaunch.testing.meter import LEFT, PEAK, largest


class Summary:
    def __init__(self, plan: Handoff) -> None:
        self._folder = None if plan.repeats_fits else plan.progress_dir
        self._peak_mib: dict[str, float] = {}
        self._left_mib: dict[str, float] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        figures: dict[str, Any] = dict(report.user_properties)
        if PEAK in figures:
            self._peak_mib[report.nodeid], self._left_mib[report.nodeid] = figures[PEAK], figures[LEFT]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for title, sizes in (("highest peaks", self._peak_mib), ("left behind", self._left_mib)):
            if lines := largest(sizes):
                terminalreporter.section(f"GPU memory: {title}")
                terminalreporter.line("\n".join(lines))

    def pytest_sessionfinish(self) -> None:
        if self._folder and self._peak_mib:
            with contextlib.suppress(OSError), open(os.path.join(self._folder, TESTS), "a") as log:
                for test, peak in sorted(self._peak_mib.items()):
                    print(json.dumps({"name": test, "peak_mib": peak, "left_mib": self._left_mib[test]}), file=log)
