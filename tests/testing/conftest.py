import os

import pytest

from tests.support import TIMEOUT


@pytest.fixture
def run_tests(pytester, monkeypatch):
    """Runs `tflaunch run OPTIONS -m pytest ARGUMENTS` on a machine, in pytester's folder."""

    def run(machine, *arguments, options=(), **variables):
        chosen = ["--python", machine.python] if machine.python else []
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", machine.env | variables)
            return pytester.run("tflaunch", "run", *chosen, *options, "-m", "pytest", *arguments, timeout=TIMEOUT)

    return run
