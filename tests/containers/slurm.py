"""A real Slurm with two nodes, in namespaces of its own. The nodes' GPUs are the simulated driver's."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

from tests import simulator
from tests.containers.conftest import need
from tests.containers.engine import run
from tests.namespaces import require
from tests.support import wait_until

# One host file describes both nodes, so that one ledger shows all that happened. Each node sees only its own half.
CARDS = [
    *(simulator.card(index) for index in range(4)),
    *(simulator.card(index) for index in (4, 5)),
    *(simulator.card(index, "Tesla T4", 15360, capability="7.5") for index in (6, 7)),
]
FILES = {
    "hosts": "127.0.0.1 localhost\n192.0.2.1 head\n192.0.2.11 n1\n192.0.2.12 n2\n",
    "gres.conf": """
NodeName=n1 Name=gpu Type=a100 File=/run/gpus/nvidia[0-3] Flags=nvidia_gpu_env
NodeName=n2 Name=gpu Type=a100 File=/run/gpus/nvidia[0-1] Flags=nvidia_gpu_env
NodeName=n2 Name=gpu Type=t4 File=/run/gpus/nvidia[2-3] Flags=nvidia_gpu_env
""",
    "cgroup.conf": "CgroupPlugin=cgroup/v1\nCgroupMountpoint=/run/cgroup\n",
    "prolog": """#!/bin/sh
case $SLURMD_NODENAME in n1) echo export FAKEGPU_ONLY=0,1,2,3;; n2) echo export FAKEGPU_ONLY=4,5,6,7;; esac
""",
    "slurm.conf": """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=@/controller
SlurmdSpoolDir=@/%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/@tracking
TaskPlugin=task/none
TaskProlog=@/prolog
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
# A requeued job waits this long.
AuthInfo=cred_expire=5
MessageTimeout=60
MinJobAge=3600
ReturnToService=2
NodeName=n1 CPUs=16 RealMemory=65536 Gres=gpu:a100:4
NodeName=n2 CPUs=16 RealMemory=65536 Gres=gpu:a100:2,gpu:t4:2
PartitionName=gpu Nodes=n[1-2] Default=YES
""",
}
START = """
hostname head
ip link set lo up
ip link add switch type bridge
ip address add 192.0.2.1/24 dev switch
ip link set switch up
mount --bind hosts /etc/hosts
mount -t tmpfs none /run
mkdir -p /run/munge /run/lock /run/gpus /run/cgroup/freezer
[ -z "$FREEZER" ] || mount --bind "$FREEZER" /run/cgroup/freezer
for minor in 0 1 2 3; do mknod /run/gpus/nvidia$minor c 195 $minor; done

# `apptainer --nv` finds the driver in the loader's cache.
ldconfig -X -i -C ld.so.cache "$PWD/driver"
mount --bind ld.so.cache /etc/ld.so.cache

mungekey --create --keyfile "$PWD/munge.key"
munged --force --key-file "$PWD/munge.key" --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
slurmctld -D &
for number in 1 2; do
    node=n$number
    ip netns add $node
    ip link add $node type veth peer name eth0 netns $node
    ip link set $node master switch up
    ip -n $node address add 192.0.2.1$number/24 dev eth0
    ip -n $node link set eth0 up
    ip -n $node link set lo up
    nsenter --net=/run/netns/$node unshare --uts sh -c "hostname $node; exec slurmd -D" &
done
wait
"""
FREEZER = Path("/sys/fs/cgroup/freezer")
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")


class Slurm:
    """With `tracking` as `cgroup`, Slurm signals only each task's first process; with `linuxproc`, every process."""

    def __init__(self, root, driver, tracking):
        self.root = root
        self.env = {"SLURM_CONF": str(root / "slurm.conf")}
        self.freezer = FREEZER / f"tflaunch-tests-{os.getpid()}" if tracking == "cgroup" else None
        for name, text in FILES.items():
            (root / name).write_text(text.replace("@tracking", tracking).replace("@", str(root)))
        (root / "prolog").chmod(0o755)
        for name in ("controller", "n1", "n2", "driver"):
            (root / name).mkdir()
        for library in simulator.DRIVER_LIBRARIES:
            (root / "driver" / library).write_bytes((driver / library).read_bytes())

    def __enter__(self):
        if self.freezer:
            self.freezer.mkdir()
        namespaces = ["--net", "--mount", "--uts", "--ipc", "--pid"]
        command = ["unshare", *namespaces, "--mount-proc", "--kill-child", "sh", "-ec", START]
        environ = os.environ | self.env | {"FREEZER": str(self.freezer or "")}
        with (self.root / "log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=self.root, env=environ, stdout=log, stderr=log)
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        self.enter = ["nsenter", "--target", wait_until(children.read_text).strip(), *namespaces]
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        if self.freezer:
            wait_until(lambda: not run("find", self.freezer, "-type", "d", "-delete", check=False).returncode)

    def await_nodes(self):
        log = self.root / "log"
        wait_until(lambda: self.process.poll() or log.read_text().count("slurmd started") == 2)
        assert self.process.poll() is None, log.read_text()
        wait_until(lambda: self.ask("sinfo", "--noheader", "--states=idle", "--format=%D") == "2")

    def ask(self, *command):
        return run(*self.enter, *command, env=os.environ | self.env).stdout.strip()

    def job(self, number):
        """What `scontrol show job` says."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.ask("scontrol", "show", "job", number)))


@contextlib.contextmanager
def started(root, driver, tracking):
    need("slurmctld", "slurmd", "sbatch", "munged", "ip")
    require(tracking != "cgroup" or FREEZER.exists(), "freezer cgroup")
    with Slurm(root, driver, tracking) as slurm:
        slurm.await_nodes()
        yield slurm


class Login:
    """A user's shell on the cluster. The folder of `machine` is on every node."""

    def __init__(self, slurm, machine):
        self.slurm = slurm
        self.machine = machine
        machine.env |= slurm.env

    def run(self, *command, folder=".", **options):
        return self.machine.run(*self.slurm.enter, "env", "--chdir", self.machine.dir / folder, *command, **options)

    def render(self, spec, *arguments, output="job.sbatch"):
        self.machine.write("devices.yaml", spec if isinstance(spec, str) else json.dumps(spec))
        done = self.machine.tflaunch("render", "slurm", "-o", output, *arguments)
        assert done.returncode == 0, done.stderr
        return output

    def submit(self, *arguments, **options):
        done = self.run("sbatch", "--parsable", *arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def output(self, job):
        """Without the task numbers that srun puts before each line."""
        text = "".join(path.read_text() for path in self.machine.dir.rglob(f"*-{job}.out"))
        return re.sub(r"(?m)^ *\d+: ", "", text)

    def cancel_all(self):
        self.slurm.ask("scancel", "--me")
        wait_until(lambda: not self.slurm.ask("squeue", "--noheader"), pause=0.2)

    def await_output(self, job, text, times=1):
        def has_come():
            ended = self.slurm.job(job)["JobState"] in ENDED
            assert not ended or self.output(job).count(text) >= times, self.output(job)
            return self.output(job).count(text) >= times

        wait_until(has_come, timeout=400, pause=0.5)

    def await_end(self, job):
        """The job's state, exit status and number of restarts."""
        wait_until(lambda: self.slurm.job(job)["JobState"] in ENDED, timeout=400, pause=0.5)
        found = self.slurm.job(job)
        return found["JobState"], int(found["ExitCode"].partition(":")[0]), int(found["Restarts"])
