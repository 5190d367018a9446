"""Podman behind its Docker-compatible socket, with a CDI spec for the simulated driver and the CPU image."""

import json
import shutil
from pathlib import Path

from tests import simulator
from tests.containers.jobs import CPU_IMAGE
from tests.containers.sandbox import Sandbox
from tests.support import wait_until

LIBRARIES = "/usr/local/nvidia/lib64"
HOST = simulator.HOSTS / "mixed4.txt"
CONFIG = """
[containers]
netns = "bridge"
default_ulimits = []
default_sysctls = []
oom_score_adj = 0
init_path = "{tini}"
[network]
firewall_driver = "none"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
image_copy_tmp_dir = "/var/cache"
conmon_path = ["{prefix}/bin/conmon"]
helper_binaries_dir = ["{prefix}/libexec/podman", "{prefix}/lib/podman"]
runtimes = {{runc = ["{prefix}/bin/runc"]}}
"""
STORAGE = '[storage]\ndriver = "overlay"\ngraphroot = "/var/lib/containers"\nrunroot = "/run/containers"\n'


def cdi_spec(driver, by_uuid=True):
    """As `nvidia-ctk cdi generate` names the cards. Each one's hook adds it to the container's host file."""
    uuids = [line.split("|")[1] for line in HOST.read_text().splitlines() if "|GPU-" in line]
    named = {str(index): uuid for index, uuid in enumerate(uuids)} | {uuid: uuid for uuid in uuids if by_uuid}
    devices = []
    for name, pattern in (named | {"all": "GPU-"}).items():
        script = f"/bin/grep {pattern} {HOST} >> etc/fakegpu-host.txt"
        hook = {"hookName": "createContainer", "path": "/bin/sh", "args": ["sh", "-c", script]}
        devices.append({"name": name, "containerEdits": {"hooks": [hook]}})
    edits = {
        "env": ["NVIDIA_VISIBLE_DEVICES=void", f"LD_LIBRARY_PATH={LIBRARIES}"],
        "mounts": [{"hostPath": str(driver), "containerPath": LIBRARIES, "options": ["ro", "bind"]}],
    }
    return json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": edits})


class Podman(Sandbox):
    ADDRESS = "unix:///run/podman.sock"

    def __init__(self, folder, engine):
        super().__init__(folder)
        self.engine = engine

    def start(self):
        super().start()
        prefix = Path(shutil.which("podman")).resolve().parent.parent
        self.write("/etc/containers/containers.conf", CONFIG.format(prefix=prefix, tini=shutil.which("tini-static")))
        self.write("/etc/containers/storage.conf", STORAGE)
        self.write("/etc/containers/policy.json", json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        self.list_cards()
        with self.engine.saved(CPU_IMAGE) as archive:
            self.podman("load", stdin=archive)
        self.serve("env", *self.variables, "podman", "system", "service", "--time=0", self.ADDRESS)
        wait_until((self.root / "run/podman.sock").exists)

    @property
    def variables(self):
        return [
            "CONTAINERS_CONF=/etc/containers/containers.conf",
            "CONTAINERS_STORAGE_CONF=/etc/containers/storage.conf",
            f"HOME={self.folder}",
        ]

    def podman(self, *arguments, **options):
        return self.run("env", *self.variables, "podman", *arguments, **options)

    def list_cards(self, **options):
        self.write("/etc/cdi/nvidia.json", cdi_spec(self.engine.hook_folder, **options))
