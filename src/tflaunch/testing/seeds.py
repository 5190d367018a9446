"""Seeding each test, module and shared fixture by its own name, so that none depends on what ran before it."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from typing import Any

import pytest

from tflaunch.inside.job import Job, RunningTest
from tflaunch.inside.runtime import seeds


class Seeds:
    def __init__(self, job: Job) -> None:
        self._job, self._seed_of_job = job, job.state(seeds.FixedSeed).value

    def _seed(self, name: str) -> None:
        if self._seed_of_job is not None:
            seeds.start_over(self._job, zlib.crc32(f"{self._seed_of_job} {name}".encode(errors="replace")) >> 1)

    def pytest_configure(self, config: pytest.Config) -> None:
        if self._seed_of_job is not None:  # pytest-randomly may shuffle the tests, and must not seed them.
            config.option.randomly_reset_seed = False

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            self._seed(_without_folder(collector.nodeid))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Iterator[None]:
        if request.scope == "function":
            yield
            return
        name = f"fixture {fixturedef.argname}" + (f"[{request.param_index}]" if hasattr(request, "param") else "")
        name += "" if request.scope == "session" else f" of {_without_folder(request.node.nodeid)}"
        self._seed(name)
        # A fit that it runs is its own, and not that of the test that happens to come first.
        test, self._job.test = self._job.test, RunningTest(name, os.urandom(8).hex())
        yield
        self._job.test = test

    @pytest.fixture(autouse=True)
    def _tflaunch_seed(self) -> None:
        """As a plugin's fixture, it comes after the shared fixtures and before the test's own, whose seeds win."""
        self._seed(_without_folder(self._job.test.name if self._job.test else ""))


def _without_folder(node_id: str) -> str:
    """The folders in an id depend on where pytest was started."""
    path, separator, rest = node_id.partition("::")
    return os.path.basename(path) + separator + rest
