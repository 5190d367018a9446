import pytest

from tests.inside.resume.support import JOB, learnt

# By release. A module's fixture would keep an older release's result for a later test that names no release.
UNINTERRUPTED = {}


@pytest.fixture
def uninterrupted(machine, release):
    if str(release) not in UNINTERRUPTED:
        UNINTERRUPTED[str(release)] = learnt(machine(None).run("python", JOB))
    return UNINTERRUPTED[str(release)]
