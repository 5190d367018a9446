"""A Docker engine of our own: its own socket and data, and nothing changed in the machine's network."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.simulator import RUNTIME
from tests.support import ROOT, wait_until

# Images stay here between runs, so that only the first one pays for the builds.
HOME = Path(os.environ.get("TFLAUNCH_TEST_HOME", "/var/tmp/tflaunch-tests"))
BASE = "debian:trixie-slim"
# Debian's client has BuildKit built in; later ones need a plugin.
CLIENT = shutil.which("docker", path="/usr/bin") or "docker"
HOST_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def run(*command, check=True, timeout=300, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, (
        f"{command}: {done.returncode}\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    )
    return done


def copy_checkout(folder):
    """A build context that can be edited."""
    return shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache"))


class Engine:
    def __init__(self, hook_folder=None):
        """With `hook_folder` on its PATH, the engine takes the stand-in hook and runtime in it for NVIDIA's toolkit."""
        self.hook_folder = hook_folder
        self.address = f"unix://{HOME}/docker.sock"
        self.daemon = None

    @property
    def environ(self):
        return os.environ | {"DOCKER_HOST": self.address, "DOCKER_CONFIG": str(HOME / "client"), "DOCKER_BUILDKIT": "1"}

    def start(self, online=False, hook=True):
        """Containers' networks live in a namespace of the engine's own. Online, it has none, and can only build."""
        HOME.mkdir(parents=True, exist_ok=True)
        (HOME / "daemon.json").write_text("{}")
        command = [
            *("dockerd", "--host", self.address, "--config-file", HOME / "daemon.json"),
            *("--data-root", HOME / "data", "--exec-root", HOME / "exec", "--pidfile", HOME / "docker.pid"),
            *("--iptables=false", "--ip-masq=false", "--ip-forward=false"),
        ]
        if hook and self.hook_folder and not online:
            command += ["--add-runtime", f"nvidia={self.hook_folder / RUNTIME}", "--default-runtime", "nvidia"]
        if online:
            command.append("--bridge=none")
        else:
            command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]
        path = f"{self.hook_folder}:{os.environ['PATH']}" if hook and self.hook_folder else os.environ["PATH"]
        with (HOME / "dockerd.log").open("w") as log:
            self.daemon = subprocess.Popen(command, env=os.environ | {"PATH": path}, stdout=log, stderr=log)
        wait_until(lambda: self.daemon.poll() or self.docker("version", check=False).returncode == 0)
        assert self.daemon.poll() is None, (HOME / "dockerd.log").read_text()

    def stop(self):
        self.daemon.terminate()
        self.daemon.wait(120)
        # The engine leaves this mounted after a build, and the folder could not be removed.
        run("umount", HOME / "exec/netns/default", check=False)

    @contextmanager
    def restarted(self, online=False, hook=True):
        self.stop()
        self.start(online, hook)
        try:
            yield
        finally:
            self.stop()
            self.start()

    def docker(self, *arguments, **options):
        return run(CLIENT, *arguments, env=self.environ, **options)

    def compose(self, *arguments, env=None, **options):
        return run("docker-compose", "--ansi", "never", *arguments, env=self.environ | (env or {}), **options)

    def containers(self):
        return self.docker("ps", "--all", "--quiet").stdout.split()

    def inspect(self, name):
        return json.loads(self.docker("inspect", name).stdout)[0]

    @contextmanager
    def saved(self, *images):
        """A pipe from which another engine can load these images."""
        with subprocess.Popen([CLIENT, "save", *images], env=self.environ, stdout=subprocess.PIPE) as save:
            yield save.stdout

    def layer_sizes(self, image):
        return list(map(int, self.docker("history", "--human=false", "--format", "{{.Size}}", image).stdout.split()))

    def build(self, tag, context, *arguments, check=True):
        self.import_base()
        fixed = ("--network", "host", "--progress", "plain", "--tag", tag)
        return self.docker("build", *fixed, *arguments, context, check=check, timeout=1500)

    def import_base(self, suite="trixie"):
        """A stand-in for a base image, so that no registry is needed. It trusts what this machine does."""
        image = f"debian:{suite}-slim"
        if self.docker("image", "inspect", image, check=False).returncode == 0:
            return
        with tempfile.TemporaryDirectory(dir=HOME) as scratch:
            root, archive = Path(scratch, "root"), Path(scratch, "root.tar")
            run("debootstrap", "--variant=minbase", suite, root, timeout=900)
            shutil.copy(HOST_CERTIFICATES, root / "etc/host-certificates.crt")
            bulk = ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/man", "usr/share/locale")
            run("tar", "-C", root, *(f"--exclude=./{folder}/*" for folder in bulk), "-cf", archive, ".")
            self.docker("import", "--change", "ENV PIP_CERT=/etc/host-certificates.crt", archive, image)
