"""The plugin under the real command, pytest and pytest-xdist. The driver is simulated."""

import json
import sys
from xml.etree import ElementTree

import pytest

from tests.simulator import gpu_line

# Each test notes what CUDA would be told, without the seconds that TensorFlow takes to import.
NOTING = """
import ctypes, json, os, pytest

@pytest.fixture(autouse=True)
def note(request):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    gpus = getenv(b"CUDA_VISIBLE_DEVICES").decode().split(",")
    limits = list(json.loads(os.environ["TFLAUNCH_PLAN"])["limits_mib"].values())
    with open("notes", "a") as notes:
        print(json.dumps([request.node.name, os.environ.get("PYTEST_XDIST_WORKER"), gpus, limits]), file=notes)
"""
MARKED = """
import pytest

@pytest.mark.parametrize("number", range(8))
def test_plain(number): pass

@pytest.mark.gpus(2)
def test_two(): pass

@pytest.mark.gpus(8)
def test_eight(): pass
"""


@pytest.fixture
def four(machine, pytester):
    pytester.makeconftest(NOTING)
    return machine([gpu_line(index) for index in range(4)])


def notes(pytester):
    return [json.loads(line) for line in (pytester.path / "notes").read_text().splitlines()]


def test_outside_tflaunch_it_knows_its_marker_and_changes_nothing(pytester):
    pytester.makepyfile("""
        import sys, pytest

        @pytest.mark.gpus(2)
        def test_marked():
            assert not {"tensorflow", "tflaunch.inside", "tflaunch.testing.session"} & set(sys.modules)

        def test_measured(gpu_memory): pass
    """)
    result = pytester.run(sys.executable, "-m", "pytest", "--strict-markers", "-Werror", "-rs")
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["*only under `tflaunch run -m pytest`"])


def test_each_worker_has_its_own_gpu_and_a_marked_test_gets_two(four, pytester, run_tests):
    pytester.makepyfile(MARKED)
    result = run_tests(four, "-nauto", "-rs", "-Werror", "--strict-markers")
    result.assert_outcomes(passed=9, skipped=1)
    result.stdout.fnmatch_lines(["*test_each_worker*.py:9: needs 8 GPUs, and the job has 4; set gpus.count to 8"])
    given = {(worker, *gpus) for name, worker, gpus, _ in notes(pytester) if name != "test_two"}
    assert given == {(f"gw{index}", four.uuid(index)) for index in range(4)}
    assert [gpus for name, _, gpus, _ in notes(pytester) if name == "test_two"] == [[four.uuid(0), four.uuid(1)]]


def test_without_workers_a_marked_test_gets_exactly_two_and_too_few_fail_in_ci(four, pytester, run_tests):
    pytester.makepyfile(MARKED)
    result = run_tests(four, TFLAUNCH_CI="github")
    result.assert_outcomes(passed=9, errors=1)
    assert result.ret == 1
    assert {name[:8]: len(gpus) for name, _, gpus, _ in notes(pytester)} == {"test_pla": 4, "test_two": 2}


def test_more_workers_than_gpus_share_the_jobs_limit(four, pytester, run_tests):
    pytester.makepyfile(MARKED)
    options = ["--gpus=device=3", "--set=memory.limit=3000"]
    run_tests(four, "-n3", "-kplain", options=options).assert_outcomes(passed=8)
    assert {(*gpus, *limits) for _, _, gpus, limits in notes(pytester)} == {(four.uuid(3), 1000)}


def test_a_worker_that_replaces_a_crashed_one_gets_its_gpus(four, pytester, run_tests):
    pytester.makepyfile("""
        import os

        def test_ends_the_second_worker():
            if os.environ["PYTEST_XDIST_WORKER"] == "gw1":
                os.abort()

        def test_after(): pass
    """)
    run_tests(four, "-n2", "--dist=each").assert_outcomes(passed=3, failed=1)
    assert [gpus for _, worker, gpus, _ in notes(pytester) if worker == "gw2"] == [[four.uuid(2), four.uuid(3)]]


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_every_outcome_of_a_test_that_runs_apart_is_the_runs_own(four, pytester, run_tests, workers):
    pytester.makepyfile(
        test_apart="""
        import os, warnings, pytest

        pytestmark = pytest.mark.gpus(3)

        def test_passes(): warnings.warn("mind this")
        def test_fails(): print("its output"); assert 1 + 1 == 3
        def test_crashes(): os.abort()
        def test_skips(): pytest.skip("not today")
        def test_not_chosen(): pass

        if len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) != 3:
            def test_vanishes(): pass
    """
    )
    result = run_tests(four, workers, "-rs", "--junitxml=junit.xml", "-k", "not chosen", "--", "test_apart.py")
    result.assert_outcomes(passed=1, failed=3, skipped=1, warnings=1)
    assert result.ret == 1
    for text in ("assert (1 + 1) == 3", "its output", "Fatal Python error: Aborted", "did not run this", "not today"):
        assert text in result.stdout.str()
    assert len(ElementTree.parse(pytester.path / "junit.xml").findall(".//testcase")) == 5


def test_a_run_of_only_marked_tests_succeeds_and_stops_at_the_first_failure_if_told(four, pytester, run_tests):
    pytester.makepyfile(MARKED, test_bad="import pytest\n@pytest.mark.gpus(2)\ndef test_bad(): assert False")
    assert run_tests(four, "-ktest_two").ret == 0
    stopped = run_tests(four, "-x")
    stopped.assert_outcomes(passed=1, failed=1)
    assert stopped.ret == 1


def test_last_failed_chooses_among_marked_tests_and_stepwise_is_refused(four, pytester, run_tests):
    pytester.makepyfile("""
        import os, pytest
        pytestmark = pytest.mark.gpus(2)
        def test_flaky(): assert "BREAK" not in os.environ
        def test_steady(): pass
    """)
    run_tests(four, BREAK="1").assert_outcomes(passed=1, failed=1)
    run_tests(four, "--lf").assert_outcomes(passed=1)
    assert run_tests(four, "--sw").ret == pytest.ExitCode.USAGE_ERROR


def test_a_crash_after_the_marked_tests_have_passed_fails_the_run(four, pytester, run_tests):
    pytester.makepyfile("import atexit, os, pytest\n@pytest.mark.gpus(2)\ndef test_it(): atexit.register(os.abort)")
    result = run_tests(four)
    result.assert_outcomes(passed=1, failed=1)
    assert result.ret == 1


def test_a_wrong_mark_fails_its_test(cpu, pytester, run_tests):
    pytester.makepyfile("import pytest\n@pytest.mark.gpus('2')\ndef test_it(): pass")
    result = run_tests(cpu)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*takes one whole number*"])


def test_a_python_without_tflaunch_has_the_plugin_too(four, pytester, run_tests):
    four.run(sys.executable, "-m", "venv", "--without-pip", four.root / "env", check=True)
    four.python = str(four.root / "env/bin/python")
    # On the path, its .pth files do not count. This variable does the same for its entry points.
    borrowed = {"PYTHONPATH": pytest.__path__[0].rpartition("/")[0], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    pytester.makepyfile(MARKED)
    run_tests(four, "-pxdist.plugin", "-n2", "--strict-markers", **borrowed).assert_outcomes(passed=9, skipped=1)
    assert {len(gpus) for _, _, gpus, _ in notes(pytester)} == {2}
