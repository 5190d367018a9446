"""Jobs in containers, and what the simulated driver saw of them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests import simulator
from tests.support import BIN, Machine

GPU_IMAGE = "tflaunch:latest"
CPU_IMAGE = "tflaunch:cpu"
# Only Python and tflaunch, so that it is pushed and pulled in seconds.
SMALL_IMAGE = "tflaunch:small"
SHARED = "/shared"
# Text that a shell, Compose, Kubernetes or a CI service would like to expand, and that YAML would like to type.
AWKWARD = [
    *("$HOME", "${HOME}", "$$", "$(TFLAUNCH_SPEC_YAML)", "$$(HOME)", "${{ github.sha }}", "$[[ inputs.a ]]", "`id`"),
    *('it\'s "so"', "two\nlines\n", " lead", "tab\t", "a\\x24b", "# no: comment", "данные 数据 🙂", "\u2028\x85"),
    *("", "no", "y", "1e3", "010", "1:30", "~", "--", "*"),
]
AWKWARD_ENV = {f"V{number}": text for number, text in enumerate(AWKWARD)}
ECHO = """
import json, os, sys
print("ECHO", json.dumps([sys.argv[1:], {k: v for k, v in os.environ.items() if k[0] == "V" and k[1:].isdigit()}]))
"""
# Puts one tensor on each GPU that TensorFlow lists.
PROBE = """
import ctypes, json, os, tensorflow as tf
gpus = tf.config.list_physical_devices("GPU")
for number in range(len(gpus)):
    with tf.device(f"/GPU:{number}"):
        assert "GPU" in tf.identity(tf.constant([1.0] * 1000)).device
# pynvml would count the job's gpus, not the container's.
nvml, granted = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetCount_v2(ctypes.byref(granted)) == 0
limits = [d.memory_limit for p in tf.config.get_visible_devices("GPU")
          for d in tf.config.get_logical_device_configuration(p) or []]
print("PROBE", json.dumps({"gpus": len(gpus), "granted": granted.value, "limits": limits}))
"""


def add_pytest(folder):
    """For an image that lacks it. In the working folder, `-m pytest` finds it."""
    site = Path(pytest.__file__).parent.parent
    [pluggy] = site.glob("pluggy-*.dist-info")
    for package in ("pytest", "_pytest", "pluggy", "iniconfig", "pygments", "xdist", "execnet", pluggy.name):
        shutil.copytree(site / package, folder / package)
    shutil.copy(site / "py.py", folder)


def printed(mark, output):
    return [json.loads(text) for text in re.findall(rf"{mark} (.*)", output)]


def accuracy(output):
    return float(re.search(r"held-out accuracy: ([\d.]+)", output)[1])


class Box:
    """A simulated GPU host with an engine. `machine` is its command line, and its folder is /shared in containers."""

    def __init__(self, engine, root):
        self.engine = engine
        self.root = root
        self.locks = root / "locks"
        self.locks.mkdir()
        self.locks.chmod(0o1777)
        self.use_host("mixed4")

    def use_host(self, name):
        (self.engine.hook_folder / "host.txt").write_text((simulator.HOSTS / f"{name}.txt").read_text())
        (self.root / name).mkdir()
        self.machine = Machine(self.root / name, self.engine.hook_folder, name)
        self.machine.env |= {key: self.engine.environ[key] for key in ("DOCKER_HOST", "DOCKER_CONFIG")}
        self.dir = self.machine.dir
        self.dir.chmod(0o777)
        self.machine.ledger = self.dir / "ledger.txt"
        self.machine.ledger.touch()
        self.machine.ledger.chmod(0o666)
        self.machine.write("probe.py", PROBE)
        self.machine.write("echo.py", ECHO)
        self.mount = f"{self.dir}:{SHARED}"
        self.env = {"FAKEGPU_LEDGER": f"{SHARED}/ledger.txt"}

    def docker_options(self):
        return ["--volume", self.mount, *(f"--env={name}={value}" for name, value in self.env.items())]

    def run(self, *arguments, **options):
        return self.engine.docker("run", "--rm", *self.docker_options(), *arguments, **options)

    def render(self, spec, *arguments):
        self.machine.write("devices.yaml", json.dumps(spec) if isinstance(spec, dict) else spec)
        done = self.machine.run(BIN / "tflaunch", "render", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout


def awkward_spec(script, **keys):
    """Every string is quoted, so that it means just what it says."""
    return yaml.safe_dump({**keys, "env": AWKWARD_ENV, "deploy": {"command": [script, *AWKWARD]}}, default_style='"')
