"""`memory.limit` is booked for each process that opens the GPU. The driver is simulated."""

import pytest

from tests.simulator import gpu_line
from tests.support import wait_until

# TensorFlow is imported once, and each line of input starts a process that opens the GPU, or ends the oldest.
SERVER = """
import multiprocessing, sys, time
import tensorflow as tf

def hold():
    tf.config.list_logical_devices()
    tf.constant(1.0)
    print("opened", flush=True)
    time.sleep(200)

children = []
for line in sys.stdin:
    if line == "start\\n":
        children.append(multiprocessing.get_context("fork").Process(target=hold, daemon=True))
        children[-1].start()
    else:
        children.pop(int(line)).kill()
"""

pytestmark = pytest.mark.slow


def serving(machine, spec):
    m = machine([gpu_line(0, total=10_000)])
    m.write("devices.yaml", spec)
    job = m.start("run", "-q", m.write("job.py", SERVER))

    def tell(line):
        print(line, file=job.stdin, flush=True)

    def has_room_for(mib):
        return m.tflaunch("run", "--set", "gpus.wait=0", "--set", f"memory.limit={mib}", "--", "true").returncode == 0

    return job, tell, has_room_for


def test_each_process_is_booked_while_it_lives_and_one_without_room_waits(machine):
    job, tell, has_room_for = serving(machine, "{gpus: {count: 1, wait: 2m}, memory: {limit: 4000}}")
    tell("start")
    assert job.stdout.readline() == "opened\n"
    assert has_room_for(6000)
    tell("start")
    assert job.stdout.readline() == "opened\n"
    assert not has_room_for(3000)
    assert has_room_for(2000)

    tell("start")
    assert any("no room for one more" in line for line in iter(job.stderr.readline, ""))
    tell(0)
    assert job.stdout.readline() == "opened\n"
    assert not has_room_for(3000)
    tell(0)
    wait_until(lambda: has_room_for(6000))


def test_without_a_wait_the_job_ends_with_75(machine):
    job, tell, _ = serving(machine, "memory: {limit: 60%}")
    tell("start")
    assert job.stdout.readline() == "opened\n"
    tell("start")
    assert job.wait(60) == 75
    assert "4000 MiB free and not reserved, but 6000 MiB needed" in job.stderr.read()
