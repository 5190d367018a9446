"""What is said of a job that was killed or has crashed. A real container's limit is in containers/test_cdi.py."""

import signal

import pytest

from tflaunch.host.cgroup import HostMemory, host_memory
from tflaunch.launch.supervise.deaths import out_of_memory
from tflaunch.protocol.progress import Buffer

GIB = 2**30
BEFORE = HostMemory(total=64 * GIB, limit=GIB, times_at_limit=3, kills=1)


@pytest.mark.slow
def test_a_crash_shows_pythons_stack_and_keeps_its_signal(cpu):
    finished = cpu.tflaunch("run", cpu.write("job.py", "import ctypes, tensorflow\nctypes.string_at(0)"))
    assert finished.returncode == -signal.SIGSEGV
    assert 'job.py", line 2' in finished.stderr
    assert "the job has crashed with SIGSEGV" in finished.stderr


def test_a_kill_that_the_kernel_has_not_counted_is_not_put_down_to_memory():
    assert out_of_memory(BEFORE, BEFORE._replace(times_at_limit=9), GIB, []) is None


def test_the_limit_is_blamed_only_if_it_was_reached():
    assert "limit of 1024 MiB" in out_of_memory(BEFORE, BEFORE._replace(kills=2, times_at_limit=4), GIB, [])
    assert "machine's 64.0 GiB" in out_of_memory(BEFORE, BEFORE._replace(kills=2), GIB, [])


def test_only_buffers_that_can_matter_are_named():
    buffers = [
        Buffer("shuffle buffer", "a.py:1", 1000, 8000),
        Buffer("cache", "a.py:2", None, None),
        Buffer("shuffle buffer", "a.py:3", 50_000, 30 * GIB),
    ]
    said = out_of_memory(BEFORE, BEFORE._replace(kills=2), GIB, buffers)
    assert "a.py:1" not in said
    assert "the cache at a.py:2" in said
    assert "the shuffle buffer of 50,000 elements at a.py:3 (an estimated 30.0 GiB when full)" in said


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "1048576",
                "job/memory.events": "max 90\noom 4\noom_kill 7",
                "job/step/memory.max": "max",
                "job/step/memory.events": "max 0\noom 0\noom_kill 2",
            },
        ),
        (
            "4:memory:/docker/abc\n0::/",
            {
                "memory/memory.limit_in_bytes": "1048576",
                "memory/memory.failcnt": "4",
                "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2",
            },
        ),
    ],
    ids=["version 2, with the limit above", "version 1, in a container"],
)
def test_reading_a_cgroup(tmp_path, membership, files):
    for name, text in {**files, "membership": membership, "vmstat": "oom_kill 99"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    memory = host_memory(tmp_path / "membership", tmp_path, tmp_path / "vmstat")
    assert memory[1:] == (2**20, 4, 2)
