"""The project's image under a real Apptainer, on the nodes of a real Slurm."""

import hashlib
import json
import re
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests import simulator
from tests.containers.conftest import need
from tests.containers.engine import CLIENT, HOME, run
from tests.containers.jobs import AWKWARD, AWKWARD_ENV, CPU_IMAGE, ECHO, PROBE, printed
from tests.containers.slurm import GPUS, Login, examples_in_the_guide, running_slurm
from tests.support import wait_until

pytestmark = pytest.mark.cgroup_v1

# Trains 2 epochs of 60 steps. With `slow`, its first start waits early in the second epoch, and then takes its time.
# Simulated GPUs run no kernels, so it only lists those that it has, and trains on the CPU.
TRAIN = """
import hashlib, os, sys, time
import keras, numpy as np, tensorflow as tf

print("GPUS", len(tf.config.list_physical_devices("GPU")), flush=True)
tf.config.set_visible_devices([], "GPU")

class Progress(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        print("TRAINED", [self.epoch, batch], flush=True)
        if "slow" in sys.argv and "SLURM_RESTART_COUNT" not in os.environ and (self.epoch, batch) >= (1, 2):
            time.sleep(1)
            while not os.path.exists("go-on"):
                time.sleep(0.1)

keras.utils.set_random_seed(3)
x = np.random.normal(size=(480, 4)).astype("float32")
rows = tf.data.Dataset.from_tensor_slices((x, x[:, :1] * 2)).shuffle(480).batch(8)
model = keras.Sequential([keras.layers.Dense(5, "tanh"), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.05), "mse")
model.fit(rows, epochs=2, verbose=0, shuffle=False, callbacks=[Progress()])
print("WEIGHTS", hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest())
"""
# Prints how many SIGTERMs came within two seconds of the first. Like a save, it then reads more of the image.
COUNTS = """
import os, select, signal, time
reading, writing = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writing)
signal.signal(signal.SIGTERM, lambda *_: None)
print("started", flush=True)
select.select([reading], [], [])
time.sleep(2)
import numpy
print("SIGNALS", len(os.read(reading, 100)))
"""
AT_THE_LIMIT = ["--batch", "--signal=USR1"]
# Without setuid, which is the default, a user's Apptainer serves the image's files from a process in the job.
WITH_FUSE = {"APPTAINER_USERNS": "1"}


def unpack_as_oci(saved, folder):
    """The image as an OCI layout. Given Docker's own archive, Apptainer spends a minute compressing the layers."""
    with tarfile.open(fileobj=saved, mode="r|") as archive:
        archive.extractall(folder, filter="data")
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)

    def blob(kind, name, digest=None):
        digest = digest or f"sha256:{hashlib.sha256((folder / name).read_bytes()).hexdigest()}"
        if not (link := folder / "blobs" / digest.replace(":", "/")).exists():
            link.symlink_to(folder / name)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": link.stat().st_size}

    [image] = json.loads((folder / "manifest.json").read_text())
    digests = json.loads((folder / image["Config"]).read_text())["rootfs"]["diff_ids"]
    layers = [blob("layer.v1.tar", *layer) for layer in zip(image["Layers"], digests, strict=True)]
    manifest = {"schemaVersion": 2, "config": blob("config.v1+json", image["Config"]), "layers": layers}
    (folder / "image.json").write_text(json.dumps(manifest))
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", "image.json")]}
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')


@pytest.fixture(scope="module")
def sif(engine):
    """The CPU image, not compressed."""
    need("apptainer")
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        source = Path(scratch, "source")
        with engine.saved(CPU_IMAGE) as saved:
            unpack_as_oci(saved, source)
        build = ["apptainer", "build", "--disable-cache", "--tmpdir", scratch, "--mksquashfs-args", "-noD -noF -noI"]
        run(*build, f"{scratch}/train.sif", f"oci:{source}", timeout=900)
        shutil.rmtree(source)
        yield f"{scratch}/train.sif"


@pytest.fixture(scope="module")
def slurm(request, tmp_path_factory, driver):
    with running_slurm(tmp_path_factory.mktemp("slurm"), driver, getattr(request, "param", "cgroup")) as running:
        yield running


@pytest.fixture
def login(slurm, machine):
    made = Login(slurm, machine(GPUS))
    # Root would keep capabilities that a user's container lacks. A cluster's /tmp is shared here only if it is bound.
    made.machine.env |= {"APPTAINER_NO_PRIVS": "1", "APPTAINER_NO_MOUNT": "tmp,home", "TFLAUNCH_LEASE_DIR": ""}
    made.machine.env["APPTAINER_BIND"] = ",".join(str(made.machine.root / name) for name in ("host.txt", "ledger.txt"))
    made.machine.ledger.touch()
    yield made
    made.cancel_all()


@pytest.fixture
def cuda_wheels(login, driver):
    """Stand-ins for what the GPU image has and the CPU image lacks. The driver itself comes only through --nv."""
    wheels = login.machine.root / "wheels"
    wheels.mkdir()
    for name in set(simulator.libraries_for("2.22")) - {*simulator.DRIVER_LIBRARIES, "libcudart.so.12"}:
        shutil.copy(driver / name, wheels)
    (wheels / "libcudart.so.12").symlink_to("/.singularity.d/libs/libcuda.so.1")
    login.machine.env["APPTAINER_BIND"] += f",{wheels}:/wheels:ro"
    login.machine.env["APPTAINERENV_LD_LIBRARY_PATH"] = "/wheels"


def test_the_hosts_python_does_not_reach_the_launcher(login, sif):
    login.machine.write("modules/click.py", "raise ImportError('for another Python')")
    env = {"PYTHONPATH": "modules", "VIRTUAL_ENV": "environment"}
    login.machine.write("environment/bin/python", "")
    done = login.run("apptainer", "-q", "run", sif, "-q", "--gpus", "none", "-m", "platform", env=env)
    assert done.returncode == 0
    assert done.stdout[:5] == "Linux"
    assert done.stderr == ""


def test_a_src_package_is_imported_from_the_projects_folder(login, sif):
    login.machine.write("src/own/__main__.py", "print('from', __file__)")
    job = login.submit(login.render({"gpus": "none", "deploy": {"slurm": {"apptainer": sif}}}, "--", "-m", "own"))
    assert login.await_end(job) == ("COMPLETED", 0, 0), login.output(job)
    assert "from /app/src/own/__main__.py" in login.output(job)


def test_without_nv_the_error_names_it(login, sif):
    done = login.run("srun", "--gres=gpu:1", "apptainer", "run", sif, "--gpus", "count=1", "-m", "platform")
    assert done.returncode == 69
    assert "apptainer run --nv" in done.stderr


def test_text_stays_text_and_folders_are_bound(login, sif):
    root = login.machine.root
    login.machine.write("echo.py", ECHO + "open('/results/copy', 'w').write(open('data/rows').read())")
    (root / "data").mkdir()
    (root / "data/rows").write_text("1,2")
    deploy = {"volumes": [f"{root}/data:/app/data:ro", "../results:/results"], "slurm": {"apptainer": sif}}
    spec = {"gpus": "none", "env": AWKWARD_ENV, "report": {"dir": "${SCRATCH}/${SLURM_JOB_ID}"}, "deploy": deploy}
    file = login.render(json.dumps(spec, ensure_ascii=False).replace("\u2028\x85", r"\L\N"), "--", "echo.py", *AWKWARD)
    job = login.submit(file, env={"SCRATCH": root / "scratch", "PYTHONHOME": "/nowhere"})
    assert login.await_end(job) == ("COMPLETED", 0, 0), login.output(job)
    assert printed("ECHO", login.output(job)) == [[AWKWARD, AWKWARD_ENV]]
    assert (root / "results/copy").read_text() == "1,2"
    assert (root / "scratch" / job / "run.json").exists()


def test_tensorflow_opens_only_the_gpu_that_slurm_gave(login, sif, cuda_wheels):
    login.machine.write("probe.py", PROBE)
    spec = {"gpus": {"name": "T4"}, "deploy": {"slurm": {"apptainer": sif}}}
    job = login.submit(login.render(spec, "--", "probe.py"), env={"APPTAINER_CLEANENV": 1, "SINGULARITY_COMPAT": 1})
    assert login.await_end(job) == ("COMPLETED", 0, 0), login.output(job)
    assert printed("PROBE", login.output(job))[0]["gpus"] == 1
    assert login.machine.contexts() == {6}


@pytest.mark.full
def test_two_nodes_reach_the_time_limit_in_mid_epoch_and_end_at_the_uninterrupted_weights(login, sif, cuda_wheels):
    login.machine.write("train.py", TRAIN)
    deploy = {"grace": "10m", "slurm": {"time": "1h", "apptainer": sif}}
    spec = {"gpus": 1, "workers": 2, "checkpoint": {"dir": "../ck/${SLURM_JOB_ID}"}, "deploy": deploy}
    job = login.submit(login.render(spec, "--", "train.py", "slow"))
    login.await_output(job, "TRAINED [1, 2]", times=2)
    assert login.job(job)["NodeList"] == "n[1-2]"

    # The limit is brought within the grace, as no fixed one falls in mid-epoch on every machine. Slurm looks twice a
    # minute, which leaves time for the run to compare with.
    hours, minutes, _ = map(int, login.job(job)["RunTime"].split(":"))
    login.ask("scontrol", "update", f"JobId={job}", f"TimeLimit={hours * 60 + minutes + 9}")
    whole = login.submit(login.render(spec, "--", "train.py", output="whole.sbatch"))
    assert login.await_end(whole) == ("COMPLETED", 0, 0), login.output(whole)
    # The next start must not begin until it has its hour back.
    login.ask("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    login.await_output(job, "time limit is near")
    login.machine.write("go-on", "")
    login.await_output(job, "queueing again")
    wait_until(lambda: login.job(job)["JobState"] == "PENDING", pause=0.2)
    login.ask("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    login.ask("scontrol", "update", "PartitionName=gpu", "State=UP")

    assert login.await_end(job) == ("COMPLETED", 0, 1), login.output(job)
    assert printed("GPUS", login.output(job)) == [1] * 4
    first, second = (printed("TRAINED", part) for part in login.output(job).split("queueing again"))
    assert [1, 2] <= max(first) < [1, 59]
    assert sorted(first + second) == sorted(printed("TRAINED", login.output(whole)))
    weights = re.findall(r"WEIGHTS (\w+)", login.output(job) + login.output(whole))
    assert len(weights) == 4
    assert len(set(weights)) == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("slurm", "scancel", "mount", "end"),
    [
        ("cgroup", AT_THE_LIMIT, WITH_FUSE, "FAILED"),
        ("cgroup", [], WITH_FUSE, "CANCELLED"),
        ("linuxproc", AT_THE_LIMIT, WITH_FUSE, "FAILED"),
        ("linuxproc", [], {}, "CANCELLED"),
    ],
    indirect=["slurm"],
)
def test_a_stopped_job_gets_one_sigterm_and_can_still_read_its_image(login, sif, scancel, mount, end):
    login.machine.write("counts.py", COUNTS)
    spec = {"gpus": "none", "checkpoint": {"dir": "ck"}, "deploy": {"slurm": {"apptainer": sif, "requeues": 0}}}
    job = login.submit(login.render(spec, "--", "counts.py"), env=mount)
    login.await_output(job, "started")
    login.ask("scancel", *scancel, job)
    assert login.await_end(job)[0] == end
    assert printed("SIGNALS", login.output(job)) == [1], login.output(job)


def test_a_failure_in_the_image_is_the_jobs_status(login, sif):
    spec = {"gpus": "none", "checkpoint": {"dir": "ck"}, "deploy": {"slurm": {"apptainer": sif}}}
    job = login.submit(login.render(spec, "--", "sh", "-c", "exit 7"))
    assert login.await_end(job) == ("FAILED", 7, 0), login.output(job)


@pytest.mark.full
def test_the_guide_leads_from_a_project_to_a_finished_job(login, engine, cuda_wheels):
    need("apptainer")
    spec, at_home, on_the_cluster, to_follow, by_hand, _ = examples_in_the_guide()
    machine = login.machine
    for name, text in {"devices.yaml": spec, "train.py": TRAIN, "requirements.txt": "tensorflow"}.items():
        machine.write(f"home/train/{name}", text)
    # This engine builds only on the host's network, and converting the GPU image would take many minutes.
    docker = f'docker() {{ [ $1 != build ] || set -- "$@" --network=host --target=cpu; {CLIENT} "$@"; }}'
    with engine.restarted(online=True):
        env = {name: value for name, value in engine.environ.items() if name.startswith("DOCKER_")}
        done = machine.run("bash", "-ec", f"{docker}\ncd home/train\n{at_home}", env=env, timeout=1500)
    assert done.returncode == 0, done.stderr
    engine.docker("rmi", "train:latest")
    (machine.dir / "home/train").rename(machine.dir / "cluster")

    def on_the_login_node(*command):
        done = login.run(*command, folder="cluster", env=WITH_FUSE | {"APPTAINER_DISABLE_CACHE": "1"}, timeout=1500)
        assert done.returncode == 0, done.stderr
        return done.stdout

    job = on_the_login_node("bash", "-ec", on_the_cluster).split()[-1]
    assert login.await_end(job) == ("COMPLETED", 0, 0), login.output(job)
    assert printed("GPUS", login.output(job)) == [1]
    [weights] = re.findall(r"WEIGHTS \w+", on_the_login_node("bash", "-ec", to_follow))
    assert weights in on_the_login_node("bash", "-ec", by_hand)
