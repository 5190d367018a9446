import pytest

from tflaunch.protocol.project import find_project


@pytest.mark.parametrize("start", ["", "/"])
def test_the_search_for_the_project_ends_at_the_root_however_that_is_written(tmp_path, start):
    assert find_project(f"{start}{tmp_path}/src/a.py") is None
    (tmp_path / ".tflaunch").mkdir()
    assert find_project(f"{start}{tmp_path}/src/a.py") == f"{start}{tmp_path}"
