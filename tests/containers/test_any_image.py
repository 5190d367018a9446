"""`run --image` with images that hold no tflaunch, on a real engine. The driver is simulated."""

import json
import os
import random
import signal
from pathlib import Path

import pytest

from tests.containers.engine import BASE
from tests.containers.jobs import AWKWARD, AWKWARD_ENV, add_pytest, awkward_spec, printed
from tests.containers.stand_ins import CUDA_FOLDER, PREFIX, derive, with_tensorflow
from tests.support import wait_until
from tests.testing.test_plugin import MARKED, NOTING

# Like conda's, it puts Python on PATH. It also stays as the job's parent, passes no signal on, and splits words.
ACTIVATE = f"""#!/bin/sh
export PATH={PREFIX}/bin:$PATH PYTHONPATH=/vendor GREETING=entrypoint CUDA_VISIBLE_DEVICES=5
touch /tmp/activated
cd /
$@
exit $?
"""
ON_GPUS = """
import json, os, sys, tensorflow as tf, tflaunch
gpus = tf.config.list_logical_devices("GPU")
for gpu in gpus:
    with tf.device(gpu.name):
        assert "GPU" in tf.identity(tf.constant([1.0] * 1000)).device
open(os.path.expanduser("~/written"), "w")
print("SEEN", json.dumps([sys.version_info[:2], len(gpus), tflaunch.is_chief(), os.environ["OMP_NUM_THREADS"]]))
"""
TRAIN = """
import json, os, keras, numpy as np, tflaunch
class Preempt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        epochs.append(epoch)
        if epoch == 2 and os.path.exists("preempt"):
            os._exit(9)
epochs, x = [], np.linspace(-1, 1, 64, dtype="float32").reshape(32, 2)
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, kernel_initializer="ones")])
model.compile("sgd", "mse")
model.fit(x, x[:, :1] * 3, batch_size=32, epochs=4, verbose=0, callbacks=[Preempt()])
weights = [round(float(w), 4) for w in model.get_weights()[0].flat]
print("TRAINED", json.dumps([tflaunch.is_chief(), tflaunch.strategy().num_replicas_in_sync, epochs, weights]))
"""
COUNT_SIGNALS = """
import signal, sys, time
got = []
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda received, _: (got.append(received), print("got", got, flush=True)))
print("ready")
while signal.SIGTERM not in got:
    time.sleep(0.05)
time.sleep(1.5)
open("ended", "a").write("x")
sys.exit(40 + len(got))
"""


@pytest.fixture(scope="module")
def python38(engine, tmp_path_factory):
    """TensorFlow 2.13. Its `python3` is 3.8, and its `python` another that lacks TensorFlow."""
    other = f'#!/bin/sh\nexec {PREFIX}/bin/python3 -S "$@"\n'
    folder = tmp_path_factory.mktemp("images") / "python38"
    path = f"ENV PATH=/usr/local/bin:/usr/bin:{PREFIX}/bin"
    return derive(engine, with_tensorflow(engine, "2.13"), folder, path, files={"/usr/local/bin/python": other})


def behind_an_entrypoint(engine, folder, release):
    """An image with that TensorFlow, which only its entrypoint puts on PATH."""
    files = {"/app/activate.sh": ACTIVATE, "/vendor/vendored.py": "", "/app/own.py": "print('own command')"}
    changes = ("WORKDIR /app", 'CMD ["python", "own.py"]')
    return derive(engine, with_tensorflow(engine, release), folder, *changes, entrypoint=["./activate.sh"], files=files)


@pytest.fixture(scope="module")
def activated(engine, tmp_path_factory):
    return behind_an_entrypoint(engine, tmp_path_factory.mktemp("images") / "activated", "2.13")


@pytest.fixture(scope="module")
def keras3(engine, tmp_path_factory):
    return behind_an_entrypoint(engine, tmp_path_factory.mktemp("images") / "keras3", "2.22")


def run(host, image, *arguments, **options):
    return host.tflaunch("run", "--image", image, *arguments, **options)


def test_gpus_limits_and_the_record_on_python_3_8_as_a_user_without_a_name(box, host, python38):
    spec = {
        "gpus": {"name": "A100"},
        "memory": {"limit": "256MiB", "split": 2},
        "strategy": "none",
        "env": {"FAKEGPU_LEDGER": str(host.ledger)},
        "deploy": {"user": "4321", "cpus": 1},
        "profiles": {"cuda": {"deploy": {"volumes": [f"{box.engine.hook_folder}:{CUDA_FOLDER}:ro"]}}},
    }
    host.write("devices.yaml", json.dumps(spec))
    host.write("job.py", ON_GPUS)
    lacking = run(host, python38, "job.py")
    assert lacking.returncode == 69, lacking.stderr
    assert "libcudnn.so.8" in lacking.stderr
    assert host.contexts() == set()

    done = run(host, python38, "--profile", "cuda", "--report", "~/report", "job.py", env={"HOME": host.root})
    assert printed("SEEN", done.stdout) == [[[3, 8], 2, True, "1"]], done.stderr
    assert host.contexts() == {2}
    assert 0 < host.taken_mib(2) <= 512
    assert "/GPU:0, /GPU:1 = GPU 2" in done.stderr
    assert "tflaunch: warning" not in done.stderr
    record = json.loads((host.root / "report/run.json").read_text())
    assert record["versions"]["python"][:4] == "3.8."
    assert record["versions"]["tensorflow"] == "2.13.1"
    assert record["status"] == 0
    assert record["command"] == [f"{PREFIX}/bin/python3", "job.py"]
    assert record["gpus"][0]["label"] == "2"
    assert record["peak_host_memory_mib"] is None
    assert record["environment"]["LD_LIBRARY_PATH"].startswith(CUDA_FOLDER)


@pytest.mark.full
def test_expect_compares_the_images_versions(host, python38, keras3):
    assert run(host, python38, "--report", "report", "-m", "platform").returncode == 0
    assert run(host, python38, "--expect", "report/run.json", "--", "python3", "-V").returncode == 0
    other = run(host, keras3, "--expect", "report/run.json", "-m", "platform")
    assert other.returncode == 69, other.stderr
    assert "tensorflow: expected 2.13.1, found 2.22.0" in other.stderr


@pytest.mark.full
def test_pytest_has_the_plugin_in_an_image_without_tflaunch(host, keras3):
    host.write("conftest.py", NOTING)
    host.write("test_gpus.py", MARKED)
    add_pytest(host.dir)
    options = "-pxdist.plugin", "-nauto", "--strict-markers", "test_gpus.py"
    done = run(host, keras3, "--gpus", "0,2", "-m", "pytest", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    notes = map(json.loads, (host.dir / "notes").read_text().splitlines())
    first, second = host.uuid(0), host.uuid(2)
    assert {(worker, *gpus) for _, worker, gpus, _ in notes} == {("gw0", first), ("gw1", second), (None, first, second)}


@pytest.mark.full
def test_workers_resume_from_a_volume_and_get_one_devices_weights(host, keras3):
    host.write("train.py", TRAIN)
    alone = run(host, keras3, "--gpus", "none", "--trace", "../trace", "train.py")
    [[_, _, _, weights]] = printed("TRAINED", alone.stdout)
    assert list((host.root / "trace").rglob("*.xplane.pb")), alone.stderr

    (host.root / "disk").mkdir()
    spec = {"gpus": "none", "workers": 2, "checkpoint": {"dir": "/data/ck"}, "deploy": {"volumes": ["../disk:/data"]}}
    host.write("devices.yaml", json.dumps(spec))
    host.write("preempt", "")
    assert run(host, keras3, "train.py").returncode in (9, 75)
    assert list((host.root / "disk/ck").glob("*.ckpt"))
    (host.dir / "preempt").unlink()
    done = run(host, keras3, "train.py")
    results = [[chief, 2, [0, 1, 2, 3], weights] for chief in (False, True)]
    assert done.returncode == 0, done.stderr
    assert "had done 2 of 4 epochs" in done.stderr
    assert sorted(printed("TRAINED", done.stdout)) == results
    assert not list((host.root / "disk/ck").iterdir())


def test_the_entrypoint_prepares_the_job_and_the_spec_has_the_last_word(host, activated):
    host.write("devices.yaml", awkward_spec("echo.py"))
    assert printed("ECHO", run(host, activated).stdout) == [[AWKWARD, AWKWARD_ENV]]

    host.write("devices.yaml", "{gpus: {device_ids: [2]}, env: {GREETING: spec}, deploy: {secrets: [TOKEN]}}")
    script = """
        import os, sys, vendored
        print(*map(os.getenv, ["GREETING", "TOKEN", "PRIVATE"]), os.path.exists("/tmp/activated"))
        print(*(entry for entry in open("/proc/self/environ").read().split("\\0") if entry.startswith("CUDA_")))
        print(sys.stdin.read().upper(), end="")
        sys.exit(7)
    """
    host.write("job.py", script)
    done = run(host, activated, "-q", "job.py", input="row\n" * 100_000, env={"TOKEN": "s3cret", "PRIVATE": "x"})
    output = f"spec s3cret None True\nCUDA_VISIBLE_DEVICES={host.uuid(2)}\n" + "ROW\n" * 100_000
    assert done.returncode == 7
    assert done.stderr == ""
    assert done.stdout == output

    own = run(host, activated, env={"TOKEN": "s3cret"})
    assert own.returncode == 0, own.stderr
    assert own.stdout == "own command\n"
    assert "runs in /app" in own.stderr


def test_an_entrypoint_that_is_a_program_is_left_out_unless_it_is_the_job(engine, host, python38, tmp_path):
    files = {"/serve": '#!/bin/sh\ntouch "$1"\necho "serving $*"\n'}
    image = derive(
        engine, python38, tmp_path / "program", 'CMD ["8080"]', entrypoint=["/serve", f"{host.dir}/ran"], files=files
    )
    done = run(host, image, "--python", "3.8", "-m", "platform")
    assert done.returncode == 0
    assert done.stdout[:5] == "Linux"
    assert "without the image's entrypoint" in done.stderr
    assert not (host.dir / "ran").exists()
    assert run(host, image).stdout == f"serving {host.dir}/ran 8080\n"


@pytest.mark.full
def test_the_images_command_may_be_mere_arguments_for_its_entrypoint(engine, host, python38, tmp_path):
    command = "CMD [\"python3 -c 'print(6 * 7)'\"]"
    done = run(host, derive(engine, python38, tmp_path / "shell", command, entrypoint=["/bin/bash", "-c"]))
    assert done.returncode == 0, done.stderr
    assert done.stdout == "42\n"


def test_the_spec_reaches_a_python_whose_pythonpath_is_replaced_or_ignored(host, python38):
    host.write("seeded.py", "import random; print(random.random())")
    for command in (["sh", "-c", "PYTHONPATH=. python3 seeded.py"], ["python3", "-I", "seeded.py"]):
        done = run(host, python38, "--set", "runtime.seed=7", "--report", "report", "--", *command)
        assert done.stdout == f"{random.Random(7).random()}\n", done.stderr
        assert "warning" not in done.stderr


@pytest.mark.full
def test_an_environment_in_the_working_folder_is_used_and_left_as_it_is(host, python38):
    assert run(host, python38, "--", "python3", "-m", "venv", "--without-pip", "env").returncode == 0
    before = set(host.dir.rglob("*"))
    done = run(host, python38, "--python", "env", "--", "python", "-c", "import sys, tflaunch; print(sys.prefix)")
    assert done.stdout == f"{host.dir}/env\n", done.stderr
    assert set(host.dir.rglob("*")) == before


def test_a_volume_may_lie_within_another(host, python38):
    host.write("../outer/a.txt", "a")
    host.write("../inner/b.txt", "b")
    host.write("devices.yaml", "deploy: {volumes: ['../outer:/data', '../inner:/data/inner:ro']}")
    done = run(host, python38, "--", "cat", "/data/a.txt", "/data/inner/b.txt")
    assert done.stdout == "ab", done.stderr


def test_a_cluster_that_is_not_joined_is_named(host):
    cluster = {"cluster": {"worker": ["localhost:2222", "localhost:2223"]}, "task": {"type": "worker", "index": 1}}
    done = run(host, BASE, "--", "sh", "-c", 'echo "[$TF_CONFIG]"', env={"TF_CONFIG": json.dumps(cluster)})
    assert done.stdout == "[]\n", done.stderr
    assert "does not join the cluster" in done.stderr


def test_signals_arrive_once_and_ctrl_z_pauses_the_container(box, host, activated):
    def states():
        launcher = Path(f"/proc/{job.pid}/stat").read_text().rpartition(")")[2].split()[0]
        return launcher == "T", [box.engine.inspect(each)["State"]["Paused"] for each in box.engine.containers()]

    host.write("count.py", COUNT_SIGNALS)
    job = host.start("run", "--image", activated, "count.py", process_group=0)
    assert job.stdout.readline() == "ready\n", job.stderr.read()
    os.killpg(job.pid, signal.SIGTSTP)
    wait_until(lambda: states() == (True, [True]))
    os.killpg(job.pid, signal.SIGCONT)
    job.send_signal(signal.SIGUSR1)
    assert job.stdout.readline() == "got [10]\n"
    os.killpg(job.pid, signal.SIGTERM)
    assert job.wait(60) == 42
    assert box.engine.containers() == []


def test_a_killed_launchers_workers_get_their_grace_and_keep_the_lease(box, host, python38):
    exclusive = ("--gpus", "device=0,2", "--set", "gpus.exclusive=true")
    host.write("count.py", COUNT_SIGNALS)
    job = host.start("run", "--image", python38, *exclusive, "--set", "workers=2", "count.py")
    assert {job.stdout.readline(), job.stdout.readline()} == {"[worker 0] ready\n", "[worker 1] ready\n"}
    assert host.tflaunch("run", *exclusive, "--", "true").returncode == 75
    job.kill()
    assert host.tflaunch("run", *exclusive, "--set", "gpus.wait=60s", "--", "true").returncode == 0
    assert box.engine.containers() == []
    assert (host.dir / "ended").read_text() == "xx"


def test_what_an_old_python_cannot_apply_is_a_warning_or_an_error(engine, host, python38, tmp_path):
    # The tests' environments begin with 3.8, so this one only says that it is older.
    pretence = "import sys; sys.version_info, sys.version = (3, 7, 9), '3.7.9'\n"
    files = {f"{PREFIX}/lib/python3.8/site-packages/old.pth": pretence}
    image = derive(engine, python38, tmp_path / "old", files=files)
    host.write("job.py", "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    done = run(host, image, "--python", "python3", "--gpus", "device=0,2", "job.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"{host.uuid(0)},{host.uuid(2)}\n"
    assert "not applied: strategy" in done.stderr
    limited = run(host, image, "--python", "python3", "--set", "memory.limit=1GiB", "job.py")
    assert limited.returncode == 78, limited.stderr
    assert limited.stdout == ""
    assert "memory.limit" in limited.stderr


@pytest.mark.full
def test_what_the_image_lacks_is_named(host, python38):
    for image, arguments, words in [
        (BASE, ["echo.py"], "has no python or python3"),
        (python38, ["--python", "/nowhere/python", "echo.py"], "has no /nowhere/python"),
        (python38, ["absent.py"], "absent.py: no such file"),
    ]:
        done = run(host, image, *arguments)
        assert done.returncode == 127, done.stderr
        assert words in done.stderr
    host.write("configure.py", "import tflaunch; tflaunch.configure()")
    assert "configure() needs tflaunch installed" in run(host, python38, "configure.py").stderr
    done = run(host, BASE, "--set", "memory.limit=1GiB", "--", "echo", "ran")
    assert done.stdout == "ran\n"
    assert "warning" in done.stderr
    assert "memory.limit" in done.stderr
