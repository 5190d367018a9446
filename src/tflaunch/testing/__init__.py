"""The pytest plugin. Outside `tflaunch run` it only knows its marker and its fixture.

Like `inside`, it may be loaded by a Python where tflaunch is not installed.
"""

from __future__ import annotations

import os

import pytest

from tflaunch.protocol.handoff import PLAN_VARIABLE


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may start TensorFlow, which settles this process's GPUs."""
    early_config.addinivalue_line("markers", "gpus(count): under `tflaunch run`, the test gets this many GPUs")
    if os.environ.get(PLAN_VARIABLE):
        from tflaunch.testing.session import activate

        activate(early_config)


@pytest.fixture
def gpu_memory(request: pytest.FixtureRequest) -> object:
    """`peak_mib` is the most memory that this test has added on any one GPU so far."""
    if not request.config.pluginmanager.has_plugin("tflaunch.testing.meter"):
        pytest.skip("gpu_memory is measured only under `tflaunch run -m pytest`")
    return request.getfixturevalue("_tflaunch_memory")
