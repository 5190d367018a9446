import pytest

from tests.jobs.support import stop_all
from tests.simulator import card


@pytest.fixture
def two(machine):
    m = machine([card(0), card(1)])
    yield m
    stop_all(m)
