"""Measuring each test's GPU memory, and explaining a failure that comes from the spec or from an earlier test."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from tflaunch.inside.job import Job
from tflaunch.inside.watch import failures, memory

PEAK, LEFT = "gpu_peak_mib", "gpu_left_mib"
MOST_NAMED = 5


class GpuMemory:
    """What was held as the test began, by shared fixtures or by earlier tests, is not counted."""

    def __init__(self) -> None:
        memory.forget_peaks()
        self._at_start = {name: held.now for name, held in memory.held().items()}

    @property
    def peak_mib(self) -> float:
        return self._added_mib("peak")

    @property
    def current_mib(self) -> float:
        return self._added_mib("now")

    def _added_mib(self, figure: str) -> float:
        added = [getattr(held, figure) - self._at_start.get(name, 0) for name, held in memory.held().items()]
        return round(max([0, *added]) / memory.MIB, 1)

    def __repr__(self) -> str:
        return f"<GPU memory: peak {self.peak_mib} MiB>"


class Meter:
    def __init__(self, job: Job) -> None:
        self._job = job
        # By this process's tests.
        self._left_mib: dict[str, float] = {}

    @pytest.fixture(autouse=True)
    def _tflaunch_memory(self, request: pytest.FixtureRequest) -> Iterator[GpuMemory]:
        """As a plugin's fixture, it begins after the shared fixtures and ends after the test's own."""
        test, used = request.node, GpuMemory()
        yield used
        # pytest itself keeps the last failure's frames, and the fixtures' values, a little longer.
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        if not memory.held():
            return
        if (left := used.current_mib) >= 1:
            test.funcargs = dict.fromkeys(test.funcargs)
            gc.collect()
            left = used.current_mib
        test.user_properties += [(PEAK, used.peak_mib), (LEFT, left)]
        if left >= 1:
            self._left_mib[test.nodeid] = left

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Iterator[None]:
        outcome: Any = yield
        shown = outcome.get_result().longrepr
        if call.excinfo and hasattr(shown, "addsection") and (text := self._explanation(call.excinfo.value)):
            shown.addsection("tflaunch", text)

    def _explanation(self, error: BaseException) -> str | None:
        lines = [failures.explanation(self._job, error)]
        if self._left_mib and memory.is_out_of_memory(error):
            lines += ["Earlier tests of this process left GPU memory behind:", *largest(self._left_mib)]
        return "\n".join(filter(None, lines))


def largest(sizes_mib: dict[str, float]) -> list[str]:
    ranked = sorted(sizes_mib.items(), key=lambda each: (-each[1], each[0]))
    return [f"{size:10,.0f} MiB  {test}" for test, size in ranked[:MOST_NAMED] if size >= 1]
