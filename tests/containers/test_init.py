"""A project that `init` has filled, built and run on a real engine."""

import json
import os
import shutil

import pytest

from tests.containers.engine import BASE
from tests.containers.jobs import SHARED, accuracy, printed
from tests.containers.stand_ins import PREFIX, derive, with_tensorflow
from tests.support import ROOT
from tests.versions.environments import python_of

OWNER = 4242
CODE = ("models/blocks/net.py", "configs/base.yaml", "loaders/digits.py")
NOT_CODE = ("data/batch_1", "[raw] x/y", "loaders/cache/rows", "loaders/a.csv", ".venv/lib/site.py", ".env", "id_rsa")
ADDED_LATER = "models/token"
TRAIN = (ROOT / "app/train.py").read_text()
SRC_PROJECT = {
    "pyproject.toml": """
        [build-system]
        requires = ["setuptools>=68"]
        build-backend = "setuptools.build_meta"
        [project]
        name = "digits"
        version = "1.2"
        readme = "README.md"
        dependencies = ["scikit-learn"]
        scripts = {digits-train = "digits.cli:main"}
    """,
    "README.md": "",
    "requirements/_base.txt": "tensorflow[and-cuda]==2.19.0\nkeras==3.10.0",
    "requirements/prod.txt": "-r _base.txt\n-e .\ntflaunch",
    "requirements/dev.txt": "-r prod.txt\n-e ../not-for-the-image",
    "src/digits/__init__.py": "",
    "src/digits/cli.py": "def main():\n    from . import model\n    print('on', model.tf.__version__)",
    "src/digits/model.py": f"{TRAIN}import tensorflow as tf",
}


def init(box, files, *arguments):
    for name, text in (dict.fromkeys((*CODE, *NOT_CODE), "") | files).items():
        box.machine.write(f"digits/{name}", text)
    os.chown(box.dir / "digits", OWNER, OWNER)
    done = box.machine.tflaunch("init", "digits", *arguments)
    assert "docker compose" in done.stderr, done.stderr
    box.machine.write(f"digits/{ADDED_LATER}", "")
    return box.dir / "digits"


def shell(box, image, line):
    return box.run(image, "sh", "-c", line).stdout


def assert_holds_only_code(box, image):
    files = set(shell(box, image, "find . -type f -printf '%P\\n'").splitlines())
    assert files & {*CODE, *NOT_CODE, ADDED_LATER} == {*CODE}


@pytest.mark.full
def test_a_src_project_on_tensorflow_2_19_builds_without_its_data_and_trains(box):
    """Compose has no buildx here, so this is also the test of the classic builder."""
    project = init(box, SRC_PROJECT | {"docker/theirs": "FROM x"})
    spec = project / "devices.yaml"
    spec.write_text(spec.read_text().replace("system_packages: []", "system_packages: [tree]"))
    online = box.machine.write("online.json", json.dumps({"services": {"digits": {"build": {"network": "host"}}}}))
    file = f"--file={project}/compose.cpu.yaml"
    with box.engine.restarted(online=True):
        box.engine.import_base("bookworm")
        box.engine.compose(file, f"--file={online}", "build", env={"DOCKER_BUILDKIT": "0"}, timeout=1500)
    assert_holds_only_code(box, "digits:cpu")
    installed = shell(box, "digits:cpu", "command -v tree && pip check && pip list --format=freeze").split()
    assert {"/usr/bin/tree", "tensorflow==2.19.0", "keras==3.10.0", "digits==1.2"} <= set(installed)
    assert not [name for name in installed if "cu12" in name]
    done = box.engine.compose(file, "up")
    output = done.stdout + done.stderr
    assert "on 2.19.0" in output, output
    assert accuracy(output) >= 0.95
    assert (project / "outputs/model.keras").stat().st_uid == OWNER
    spec.write_text(spec.read_text().replace("[tree]", "[tree, ffmpeg]"))
    stale = box.engine.compose(file, "up")
    assert "before a change to deploy.system_packages" in stale.stdout + stale.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("requirements", "python", "cudnn"),
    [("tensorflow[and-cuda]==2.19.0", "3.11", "9.3.0.75"), ("tensorflow==2.15.1", "3.10", "8.9.4.25")],
)
def test_an_older_tensorflow_gets_its_own_cuda_wheels_and_the_simulated_gpu(box, requirements, python, cudnn):
    script = "import keras, numpy\nx = numpy.ones((4, 1))\nmodel = keras.Sequential([keras.layers.Dense(1)])\n"
    script += "model.compile('sgd', 'mse')\nprint('epochs', model.fit(x, x, epochs=2, verbose=0).epoch)"
    project = init(box, {"train.py": script, "requirements.txt": requirements, ".python-version": python})
    with box.engine.restarted(online=True):
        box.engine.import_base("bookworm")
        if python == "3.10":
            build_python_stand_in(box)
        box.engine.build("digits:older", project)
    installed = shell(box, "digits:older", "python -V && pip check && pip list --format=freeze")
    assert f"Python {python}." in installed
    assert f"nvidia-cudnn-cu12=={cudnn}" in installed
    done = box.run("--gpus=all", "digits:older", "--gpus", "device=2", f"{SHARED}/probe.py")
    assert printed("PROBE", done.stdout) == [{"gpus": 1, "granted": 4, "limits": []}]
    assert box.run("digits:older", "--gpus", "none", "train.py").stdout == "epochs [0, 1]\n"
    box.engine.docker("rmi", "digits:older")


def build_python_stand_in(box):
    context = box.root / "stand-in"
    prefix = python_of("2.10").parents[1]
    shutil.copytree(prefix, context / "python", symlinks=True, ignore=shutil.ignore_patterns("site-packages"))
    (context / "Dockerfile").write_text(f"FROM {BASE}\nCOPY python /opt/python\nENV PATH=/opt/python/bin:$PATH")
    box.engine.build("python:3.10-slim-trixie", context)


@pytest.mark.full
def test_buildkit_builds_it_unless_a_later_requirement_conflicts(box):
    project = init(box, {"train.py": TRAIN, "requirements.txt": "tensorflow-cpu"})
    with box.engine.restarted(online=True):
        box.engine.build("digits:plain", project, "--target", "cpu")
        for requirement, reason in [
            ("tensorflow==2.19.0", "ARG BASE=debian:bookworm-slim"),
            ("absl-py==0.15.0", "absl-py"),
        ]:
            (project / "requirements.txt").write_text(requirement)
            done = box.engine.build("conflict", project, "--target", "cpu", check=False)
            assert done.returncode
            assert reason in done.stderr
            assert "fix: " in done.stderr
    assert_holds_only_code(box, "digits:plain")


@pytest.mark.full
def test_a_package_that_setuptools_finds_by_itself_is_installed_beside_the_folders_that_init_adds(box):
    box.machine.write("flat/pyproject.toml", "[project]\nname = 'flat'\nversion = '1'\nscripts.go = 'flat:go'")
    box.machine.write("flat/flat.py", "import os\ndef go(): print(sorted(os.listdir('k8s')), os.access('outputs', 2))")
    assert "setuptools will take k8s/" in box.machine.tflaunch("init", "flat").stderr
    with box.engine.restarted(online=True):
        box.engine.build("flat", box.dir / "flat", "--target", "cpu")
    done = box.run("--env=TFLAUNCH_PROFILE=cpu", "flat")
    assert done.stdout == "['job.yaml', 'kustomization.yaml', 'outputs-claim.yaml'] True\n"


@pytest.mark.full
def test_a_base_image_with_python_3_8_keeps_its_tensorflow_and_hands_out_no_gpu(box):
    variables = (
        f"PATH={PREFIX}/bin:/usr/local/bin:/usr/bin:/usr/sbin",
        "PIP_CERT=/etc/host-certificates.crt",
        "NVIDIA_VISIBLE_DEVICES=all",
    )
    base = derive(box.engine, with_tensorflow(box.engine, "2.13"), box.root / "vendor", f"ENV {' '.join(variables)}")
    script = (
        "import sys, tensorflow as tf, toml; print(sys.version[:3], tf.__version__[:4], int(tf.reduce_sum([2, 3])))"
    )
    project = init(box, {"train.py": script, "requirements.txt": "tensorflow-cpu>=2.12\ntoml"}, "--base", base)
    with box.engine.restarted(online=True):
        box.engine.build("digits:based", project)
        (project / "requirements.txt").write_text("tensorflow==2.12.0")
        refused = box.engine.build("conflict", project, check=False)
    assert "the base image keeps its TensorFlow 2.13" in refused.stderr
    assert box.run("digits:based", "--gpus", "none", "train.py").stdout == "3.8 2.13 5\n"
    unasked = box.run("digits:based", check=False)
    assert unasked.returncode == 69
    assert "no NVIDIA driver" in unasked.stderr
    assert box.machine.uuid(2) in box.run("--gpus=device=2", "digits:based", "devices", "--json").stdout


@pytest.mark.full
def test_a_wheel_that_overwrites_tensorflows_cudnn_stops_the_build(box):
    project = init(box, {"train.py": "", "requirements.txt": "tensorflow==2.22.0\nnvidia-cudnn-cu13"})
    with box.engine.restarted(online=True):
        refused = box.engine.build("conflict", project, check=False)
    assert refused.returncode
    assert "nvidia-cudnn-cu12 and nvidia-cudnn-cu13 both install" in refused.stderr
