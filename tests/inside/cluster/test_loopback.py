"""Workers that share one machine cannot be reached from another."""

import json
import shutil

import pytest

from tests.namespaces import UNSHARE, require

# In a network of the test's own, a second namespace stands for another machine.
NETWORK = """
mount -t tmpfs none /run
ip netns add other
ip link add here type veth peer name there netns other
ip address add 192.0.2.1/24 dev here
ip -n other address add 192.0.2.2/24 dev there
ip link set lo up; ip link set here up; ip -n other link set there up
exec "$@"
"""
JOB = """
import json, os, socket, subprocess, sys
import tensorflow as tf, tflaunch

def reachable(port):
    visit = f"import socket; socket.create_connection(('192.0.2.1', {port}), 20)"
    return subprocess.run(["ip", "netns", "exec", "other", sys.executable, "-S", "-c", visit]).returncode == 0

config = json.loads(os.environ["TF_CONFIG"])
port = config["cluster"]["worker"][config["task"]["index"]].rpartition(":")[2]
strategy = OPEN
total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), None)
with socket.create_server(("", 0)) as control:
    print(json.dumps([float(total), reachable(port), reachable(control.getsockname()[1])]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["tflaunch.strategy()", "tf.distribute.MultiWorkerMirroredStrategy()"])
def test_tensorflows_servers_answer_on_loopback_alone(cpu, strategy):
    cpu.env["PATH"] += ":/usr/sbin"
    require(shutil.which("ip", path=cpu.env["PATH"]), "iproute2")
    command = ["tflaunch", "run", "--set", "workers=2", cpu.write("job.py", JOB.replace("OPEN", strategy))]
    finished = cpu.run(*UNSHARE, "--net", "sh", "-ec", NETWORK, "sh", *command)
    assert finished.returncode == 0, finished.stderr
    assert [json.loads(line.partition("] ")[2]) for line in finished.stdout.splitlines()] == [[2, False, True]] * 2
