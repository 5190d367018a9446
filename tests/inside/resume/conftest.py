import pytest

from tests.inside.resume.support import JOB, learnt
from tests.support import Machine


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, release):
    return learnt(release.use_on(Machine(tmp_path_factory.mktemp("plain"), None, None)).run("python", JOB))
