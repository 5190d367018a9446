"""A machine for tests: a working folder, a clean environment and, if asked for, the simulated driver."""

import contextlib
import ctypes.util
import functools
import os
import re
import subprocess
import sys
import sysconfig
import textwrap
import time
from collections import Counter
from pathlib import Path

from tests import simulator

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
MIB = 2**20
TIMEOUT = 240
# Where oneDNN is on by default, TensorFlow says so before it reads its log level.
ON_SOME_CPUS = re.compile(r"oneDNN custom operations are on|before absl::InitializeLog\(\)")
FOREIGN_PREFIXES = (
    *("CUDA_", "NVIDIA_", "NCCL_", "TF_", "XLA_", "KERAS_", "TFLAUNCH_", "FAKEGPU_"),
    *("SLURM_", "KUBERNETES_", "JOB_COMPLETION_", "GITHUB_", "DOCKER_", "PYTEST_", "LD_LIBRARY_PATH"),
    *("VIRTUAL_ENV", "CONDA_"),
    # One would hide a missing flush, and the other would have every command compile tflaunch anew.
    *("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE"),
)


def wait_until(condition, timeout=60, pause=0.02):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(pause)
    return value


@functools.cache
def really_installed(library):
    in_wheels = any(Path(sysconfig.get_path("platlib")).glob(f"nvidia/*/lib/{library}"))
    return in_wheels or ctypes.util.find_library(library.removeprefix("lib").partition(".so")[0]) == library


def xla_with_wheels(*flags):
    """The variable that has XLA compile with the wheel's ptxas, whatever toolkit this machine has."""
    wheel = Path(sysconfig.get_path("platlib"), "nvidia/cuda_nvcc")
    assert wheel.exists(), "install requirements/dev.lock"
    return {"XLA_FLAGS": " ".join([f"--xla_gpu_cuda_data_dir={wheel}", *flags])}


class Machine:
    """`host` is the name of a file in simulator/hosts, a list of its lines, or None for no driver at all."""

    def __init__(self, root, driver, host):
        self.root = root
        self.dir = root / "work"
        self.libraries = root / "lib"
        self.ledger = root / "ledger.txt"
        self.dir.mkdir()
        self.libraries.mkdir()
        self.has_driver = host is not None
        # The job's interpreter, where it is not the tests' own.
        self.python = None
        # The start of every command line, to enter an engine's namespaces.
        self.prefix = []
        self._started = []
        self._uuids = {}
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_PREFIXES)} | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "LD_LIBRARY_PATH": str(self.libraries),
            "TFLAUNCH_LEASE_DIR": str(root / "leases"),
            "TFLAUNCH_JOBS_DIR": str(root / "jobs"),
            "XDG_STATE_HOME": str(root / "state"),
        }
        if host is None:
            self.remove_library("libnvidia-ml.so.1")
            self.remove_library("libcuda.so.1")
            return

        text = (simulator.HOSTS / f"{host}.txt").read_text() if isinstance(host, str) else "\n".join([*host, ""])
        (root / "host.txt").write_text(text)
        self._uuids = _uuids_by_index(text)
        for name in simulator.LIBRARIES:
            (self.libraries / name).symlink_to(driver / name)
        self.env |= {
            "FAKEGPU_HOST": str(root / "host.txt"),
            "FAKEGPU_FAULTS": str(root / "faults.txt"),
            "FAKEGPU_LEDGER": str(self.ledger),
        }

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def run(self, *argv, env=None, input=None, timeout=TIMEOUT, **options):
        """Run a command to its end. `env` is laid over the machine's; None there unsets."""
        options |= {"stdin": subprocess.DEVNULL} if input is None else {"input": input}
        return subprocess.run(self._command(argv), timeout=timeout, **self._options(env) | options)

    def tflaunch(self, *args, **options):
        return self.run("tflaunch", *args, **options)

    def spawn(self, *argv, env=None, **options):
        """Start a command with pipes on its three streams. It is killed when the test ends."""
        defaults = self._options(env) | {"stdin": subprocess.PIPE}
        self._started.append(subprocess.Popen(self._command(argv), **defaults | options))
        return self._started[-1]

    def start(self, *args, **options):
        return self.spawn("tflaunch", *args, **options)

    def _command(self, argv):
        if self.python and argv[0] == "python":
            argv = (self.python, *argv[1:])
        elif self.python and argv[0] == "tflaunch" and argv[1] in ("run", "plan", "doctor"):
            argv = (*argv[:2], "--python", self.python, *argv[2:])
        return list(map(str, [*self.prefix, *argv]))

    def _options(self, env):
        environment = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return {"cwd": self.dir, "env": environment, "text": True, **pipes}

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
            for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
                with contextlib.suppress(BrokenPipeError):
                    stream.close()

    def uuid(self, index):
        """The UUID of a GPU, or of a slice such as "0:1"."""
        return self._uuids[index]

    def fail(self, function, code, gpu=None):
        """From now on `function`, which may hold a *, gives `code`: a number, "hang" or "crash". 0 mends it."""
        with open(self.env["FAKEGPU_FAULTS"], "a") as faults:
            faults.write(f"{function.partition('_')[0]} {code} {'*' if gpu is None else self.uuid(gpu)}\n")

    def await_calls(self, function, count, code=0, gpu=None):
        """As `fail`, and then wait until `function` has been called so many times more."""
        log = Path(f"{self.env['FAKEGPU_FAULTS']}.log")
        log.write_text("")
        self.fail(function, code, gpu)
        wait_until(lambda: log.read_text().split().count(function) >= count)

    def remove_library(self, name):
        (self.libraries / name).unlink(missing_ok=True)
        if really_installed(name):
            # The loader stops at a file that it cannot read, and so never reaches the real one.
            (self.libraries / name).touch()

    def keep_libraries_of(self, release):
        """Leave only the CUDA libraries that a TensorFlow such as "2.17" loads. At first there are those of all."""
        for name in set(simulator.LIBRARIES) - set(simulator.libraries_for(release)):
            self.remove_library(name)

    def _events(self):
        index_of = {uuid: index for index, uuid in self._uuids.items()}
        lines = self.ledger.read_text().splitlines() if self.ledger.exists() else []
        return [(pid, event, index_of[uuid], int(size)) for pid, event, uuid, size in map(str.split, lines)]

    def contexts(self):
        """The GPUs, and slices such as "0:1", on which any process has opened a context."""
        return {index for _, event, index, _ in self._events() if event == "context"}

    def nccl_calls(self):
        """Each call into NCCL so far, as its name and the GPU."""
        log, index_of = Path(f"{self.ledger}.nccl"), {uuid: index for index, uuid in self._uuids.items()}
        lines = log.read_text().splitlines() if log.exists() else []
        return [(function, index_of[uuid]) for function, uuid, _ in map(str.split, lines)]

    def taken_mib(self, index):
        """The most that any one process has held on a GPU."""
        held, peak = Counter(), 0
        for pid, event, where, size in self._events():
            if where == index:
                held[pid] += -size if event == "free" else size
                peak = max(peak, held[pid])
        return peak / MIB


def _uuids_by_index(host):
    uuids, index, slot = {}, -1, -1
    for line in host.splitlines():
        if not line.strip() or line.startswith("#"):
            continue
        uuid = line.split("|")[1]
        if uuid.startswith("MIG-"):
            slot = int(line.partition("slot=")[2][:1] or slot + 1)
            uuids[f"{index}:{slot}"] = uuid
        else:
            index, slot = index + 1, -1
            uuids[index] = uuid
    return uuids
