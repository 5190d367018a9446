"""A test run under `tflaunch run`: which process runs each test, and on which GPUs.

TensorFlow settles a process's GPUs once. So a test that asks for another number than its process has is put off, and
the main process starts one more pytest for each such number.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pytest

from tflaunch.inside import start
from tflaunch.inside.job import RunningTest
from tflaunch.protocol.handoff import CI_VARIABLE, read_handoff
from tflaunch.protocol.messages import counted
from tflaunch.testing import apart, shares
from tflaunch.testing.meter import Meter
from tflaunch.testing.seeds import Seeds
from tflaunch.testing.summary import Summary

SHARE_VARIABLE = "TFLAUNCH_TEST_SHARE"


def activate(config: pytest.Config) -> None:
    job = start.JOB
    if job.armed_pid is None or job.plan.raises:  # The plan is that of a `configure()`.
        return
    job.under_pytest = True
    session = Session(config, shares.device_count(job.plan), apart.take_errand(config))
    # Removed, as a pytest that a test starts is a run of its own.
    if share := read_handoff(os.environ, SHARE_VARIABLE):
        del os.environ[SHARE_VARIABLE]
        start.narrow(job, share)
    if not share:
        config.pluginmanager.register(Summary(job.plan), "tflaunch.testing.summary")
    for name, part in (("session", session), ("seeds", Seeds(job)), ("meter", Meter(job))):
        config.pluginmanager.register(part, f"tflaunch.testing.{name}")


def wanted_by(item: pytest.Item) -> int | None:
    """None without the mark, and 0 if the mark is wrong."""
    if not (mark := item.get_closest_marker("gpus")):
        return None
    count, *more = [*mark.args, *mark.kwargs.values()] or [1]
    return count if type(count) is int and count > 0 and not more and set(mark.kwargs) <= {"count"} else 0


class Session:
    def __init__(self, config: pytest.Config, devices_of_job: int, errand: apart.Errand | None) -> None:
        self._config, self._devices_of_job, self._errand = config, devices_of_job, errand
        # As they were collected. pytest-xdist later adds a test's group.
        self._ids: dict[pytest.Item, str] = {}
        self._put_off: dict[int, list[str]] = {}

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_auto_num_workers(self) -> int | None:
        if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
            return None
        return len(start.JOB.plan.uuids) or None

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        """A worker that replaces a crashed one is made from the same spec, and so gets the same GPUs."""
        for spec, share in zip(specs, shares.for_workers(start.JOB.plan, len(specs))):
            spec.env[SHARE_VARIABLE] = share.encode()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._ids[item] = item.nodeid

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Iterator[None]:
        yield  # First -k, -m and --last-failed choose.
        if self._errand:
            items[:] = [item for item in items if self._errand.includes(item.nodeid, wanted_by(item))]
        elif not self._config.option.collectonly:
            here, put_off, kept = shares.device_count(start.JOB.plan), defaultdict(list), []
            for item in items:
                if (count := wanted_by(item)) and count != here and count <= self._devices_of_job:
                    put_off[count].append(self._ids.get(item, item.nodeid))
                else:
                    kept.append(item)
            if put_off and self._config.getoption("stepwise", False):
                raise pytest.UsageError("--stepwise needs the tests in order, and marked ones run apart; use --lf -x")
            items[:], self._put_off = kept, dict(put_off)
            getattr(self._config, "workeroutput", {})["tflaunch"] = self._put_off

    def pytest_report_collectionfinish(self) -> list[str]:
        return [
            f"tflaunch: another process runs the {counted(len(ids), 'test')} marked gpus({count})"
            for count, ids in self._put_off.items()
        ]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        self._put_off.update(getattr(node, "workeroutput", {}).get("tflaunch", {}))

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Iterator[None]:
        """Those put off run while no other process of the run holds memory: before this one, or after the workers."""
        workers = self._config.pluginmanager.get_plugin("dsession")
        can_start = not session.testsfailed or self._config.option.continue_on_collection_errors
        if not workers and not hasattr(self._config, "workerinput") and can_start:
            self._run_put_off(session)
            # pytest would take their failures for errors in collecting.
            self._config.option.continue_on_collection_errors = True
            if session.shouldfail or session.shouldstop:
                session.items.clear()
        outcome: Any = yield
        if workers and self._put_off and not outcome.excinfo:
            workers.nodemanager.teardown_nodes()
            self._run_put_off(session)

    def _run_put_off(self, session: pytest.Session) -> None:
        session.testscollected += sum(map(len, self._put_off.values()))
        for count, ids in sorted(self._put_off.items()):
            apart.run(session, count, ids, {SHARE_VARIABLE: shares.for_count(start.JOB.plan, count).encode()})

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        start.JOB.test = RunningTest(self._ids.get(item, item.nodeid), os.urandom(8).hex())
        yield
        start.JOB.test = None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        count = wanted_by(item)
        if count == 0:
            pytest.fail("@pytest.mark.gpus takes one whole number from 1 up, as in gpus(2)", pytrace=False)
        if count and count > self._devices_of_job:
            reason = f"needs {counted(count, 'GPU')}, and the job has {self._devices_of_job}; set gpus.count to {count}"
            reason += "" if start.JOB.plan.uuids else f", or runtime.cpu_devices to {max(count, 2)}"
            if os.environ.get(CI_VARIABLE):
                pytest.fail(reason, pytrace=False)
            # As a mark's reason, it is shown at the test's line and not at this one.
            raise pytest.skip.Exception(reason, _use_item_location=True)
