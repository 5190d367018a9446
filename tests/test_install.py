"""The commands of docs/start.md, on Python 3.10 with TensorFlow 2.10 and the simulated driver."""

import json
import os
import re
import shutil
import ssl
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import BIN, ROOT
from tests.versions.environments import LOCKS, python_of

REQUIREMENTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
TAKE_MEMORY = "import tensorflow as tf; tf.identity([1.0, 2.0]); print(tf.__version__)"
LIMITED = "run", "--gpus", "device=2", "--set", "memory.limit=256MiB", "--set", "memory.growth=false"
# uv has certificates of its own, and would not trust a proxy that this machine trusts.
CERTIFICATES = {"SSL_CERT_FILE": os.environ.get("SSL_CERT_FILE") or ssl.get_default_verify_paths().cafile}


@pytest.fixture
def m(machine):
    """A machine whose working folder is a clone."""
    made = machine("mixed4")
    for name in ("src", "requirements"):
        shutil.copytree(ROOT / name, made.dir / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, made.dir)
    made.write("train.py", TAKE_MEMORY)
    yield made
    shutil.rmtree(made.dir)


def shell(m, commands, **variables):
    environ = CERTIFICATES | {"PATH": f"{m.dir}/.venv/bin:{m.dir}/tools:{m.env['PATH']}"} | variables
    finished = m.run("sh", "-ec", commands, env=environ, timeout=900)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def documented(heading):
    return re.search(rf"## {heading}\n.*?```sh\n(.*?)```", (ROOT / "docs/start.md").read_text(), re.DOTALL)[1]


def make_environment(m, packages):
    shell(m, f"uv venv --seed --python {python_of('2.10')}; uv pip install {packages}")


def installed(m):
    return set(shell(m, "uv pip freeze").splitlines())


def test_the_command_that_leaves_tensorflow_out_names_every_other_requirement():
    named = documented("Beside tensorflow-cpu or tf-nightly").splitlines()[0].split()[2:]
    assert set(named) == {Requirement(line).name for line in REQUIREMENTS} - {"tensorflow"}


@pytest.mark.slow
def test_an_install_changes_no_package_and_the_limit_then_holds(m):
    make_environment(m, f"-r {LOCKS}/2.10.lock")
    m.write("oldest.txt", "\n".join(line for line in REQUIREMENTS if Requirement(line).name != "tensorflow"))
    # Later releases of wheel, which TensorFlow brings, need a newer packaging than tflaunch does.
    shell(m, "uv pip install --resolution lowest-direct --reinstall -r oldest.txt wheel==0.45.1")
    before = installed(m)
    shell(m, documented("Beside your TensorFlow"))
    assert {line.split()[0].partition("==")[0] for line in installed(m) ^ before} == {"tflaunch"}
    assert shell(m, f"tflaunch {' '.join(LIMITED)} --report out train.py") == "2.10.1\n"
    assert m.contexts() == {2}
    assert m.taken_mib(2) == 256
    assert json.loads((m.dir / "out/run.json").read_text())["versions"]["python"].startswith("3.10.")
    shell(
        m, "tflaunch devices; tflaunch schema; tflaunch run --help; tflaunch init new; cd new; tflaunch render compose"
    )


@pytest.mark.slow
@pytest.mark.full
def test_an_install_beside_tensorflow_cpu_brings_no_other_tensorflow(m):
    make_environment(m, f"tensorflow-cpu==2.10.1 --constraint {LOCKS}/2.10.lock")
    before = installed(m)
    shell(m, documented("Beside tensorflow-cpu or tf-nightly"))
    assert before < installed(m)
    problems = m.run(m.dir / ".venv/bin/pip", "check").stdout.splitlines()
    assert [line.partition(" requires ")[2] for line in problems] == ["tensorflow, which is not installed."]
    assert shell(m, "tflaunch run --gpus none --report out train.py") == "2.10.1\n"
    assert json.loads((m.dir / "out/run.json").read_text())["versions"]["tensorflow-cpu"] == "2.10.1"


@pytest.mark.slow
@pytest.mark.parametrize("heading", ["Apart from your projects", "With pipx"])
def test_a_launcher_kept_apart_runs_python_3_8(m, heading):
    (m.dir / ".venv").symlink_to(python_of("2.13").parent.parent)
    m.write("devices.yaml", "gpus: [2]\nmemory: {limit: 256MiB, growth: false}")
    folders = {"UV_TOOL_DIR": m.dir / "apart", "UV_TOOL_BIN_DIR": m.dir / "tools", "UV_PYTHON": BIN / "python"}
    folders |= {"PIPX_HOME": m.dir / "apart", "PIPX_BIN_DIR": m.dir / "tools", "PIPX_MAN_DIR": m.dir / "man"}
    if "pipx" in heading:
        shell(m, "uv tool install pipx", **folders)
    assert shell(m, documented(heading), **folders).splitlines()[-1] == "2.13.1"
    assert m.contexts() == {2}
    assert m.taken_mib(2) == 256
    assert shell(m, "command -v tflaunch") == f"{m.dir}/tools/tflaunch\n"
    warned = "has no TensorFlow; name your project's" in m.run(m.dir / "tools/tflaunch", "plan").stderr
    assert warned == ("pipx" not in heading)


@pytest.mark.slow
@pytest.mark.full
def test_an_empty_environment_gets_a_tensorflow_and_an_old_one_keeps_its_pins():
    def resolved(*requirements, cuda=False):
        command = [BIN / "uv", "pip", "compile", "--python-version", "3.10", ROOT / "pyproject.toml", "-"]
        command += ["--extra", "cuda"] if cuda else []
        environ = os.environ | {name: value for name, value in CERTIFICATES.items() if value}
        return subprocess.check_output(command, input="\n".join(requirements), env=environ, text=True)

    assert "\ntensorflow==2." in resolved()
    assert {"tensorflow", "nvidia-cudnn-cu12", "nvidia-cublas-cu12"} < set(
        re.findall(r"(?m)^[\w-]+", resolved(cuda=True))
    )
    # 2.13 needs an old typing-extensions, and 2.10 an old protobuf.
    for release in ("2.10", "2.13"):
        pins = re.findall(r"(?m)^\S+==\S+", (LOCKS / f"{release}.lock").read_text())
        assert f"\ntensorflow=={release}." in resolved(*pins)
