import pytest

from tests.support import ROOT
from tests.versions.environments import python_of

ALONE = """
from tflaunch.protocol.errors import TryLater
from tflaunch.protocol.peers import Peers
try:
    Peers(["127.0.0.1:0", "127.0.0.1:1"], 0, 0.1, "test")
except TryLater as error:
    raise SystemExit(error.status)
"""


@pytest.mark.slow
def test_a_missing_worker_is_status_75_on_python_3_8_where_a_socket_has_its_own_timeout_error(cpu):
    finished = cpu.run(python_of("2.13"), "-c", ALONE, env={"PYTHONPATH": ROOT / "src"})
    assert finished.returncode == 75, finished.stderr
