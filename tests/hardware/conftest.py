import pytest

from tests.hardware.two_gpus import table

PAIRS = pytest.StashKey[list]()


@pytest.fixture
def pairs(request):
    """What the table at the end of `make test-gpu` shows."""
    return request.config.stash.setdefault(PAIRS, [])


def pytest_terminal_summary(terminalreporter, config):
    if measured := config.stash.get(PAIRS, []):
        terminalreporter.section("two GPUs beside one: paste this into a report")
        terminalreporter.line(table(measured))
