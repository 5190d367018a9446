"""`run --image`, Compose and `doctor` on real engines that have only CDI. The driver is simulated."""

import json
import re
import signal

import pytest

from tests.containers.cdi_engines import Podman, cdi_spec
from tests.containers.jobs import CPU_IMAGE, PROBE, printed

pytestmark = pytest.mark.cgroup_v1

GPUS = ("--", "cat", "/etc/fakegpu-host.txt")
# Without --python the image's own tflaunch runs the job; with it, the image is used as one that has none.
both_ways = pytest.mark.parametrize("way", [(), ("--python", "/opt/venv")], ids=["its tflaunch", "any image"])


@pytest.fixture
def host(cdi_engine, machine):
    """The command line of the host mixed4, on which the engine runs. Whatever a test starts must leave no container."""
    made = machine("mixed4")
    made.env["DOCKER_HOST"] = cdi_engine.ADDRESS
    made.prefix = cdi_engine.inside
    yield made
    cdi_engine.list_gpus()
    assert cdi_engine.docker("ps", "--all", "--quiet").stdout == ""


def run(host, *arguments, **options):
    return host.tflaunch("run", "--image", CPU_IMAGE, *arguments, **options)


def gpus_in(output):
    return re.findall(r"\|(GPU-[^|]+)\|", output)


def test_tensorflow_gets_the_gpu_asked_for(host):
    host.ledger = host.dir / "ledger.txt"
    settings = ("--set", "memory.limit=3GiB", "--set", f"env.FAKEGPU_LEDGER={host.ledger}")
    done = run(host, "--gpus", "device=2", *settings, host.write("probe.py", PROBE))
    assert printed("PROBE", done.stdout) == [{"gpus": 1, "granted": 1, "limits": [3072]}], done.stderr
    assert host.contexts() == {2}
    assert "tflaunch: warning" not in done.stderr


@pytest.mark.full
@both_ways
def test_gpus_streams_and_status_are_the_jobs(host, way):
    script = "cat /etc/fakegpu-host.txt -; echo aside >&2; exit 7"
    done = run(host, *way, "--quiet", "--gpus", "1,2", "--", "sh", "-c", script, input="row\n" * 10_000)
    assert done.returncode == 7
    assert done.stderr == "aside\n"
    assert gpus_in(done.stdout) == [host.uuid(1), host.uuid(2)]
    assert done.stdout.count("row\n") == 10_000


@pytest.mark.full
@both_ways
def test_a_signal_reaches_the_job(host, cdi_engine, way):
    script = "trap 'exit 42' TERM; echo $LAUNCHER; while :; do sleep 0.1; done"
    tflaunch = f'exec tflaunch run --set env.LAUNCHER=$$ --image {CPU_IMAGE} "$@"'
    job = host.spawn("sh", "-c", tflaunch, "sh", *way, "--", "sh", "-c", script)
    cdi_engine.run("sh", "-c", f"kill -{signal.SIGTERM} {int(job.stdout.readline())}")
    assert job.wait(60) == 42


@pytest.mark.full
def test_each_worker_is_a_container_with_its_own_gpu(host):
    command = ("--", "sh", "-c", "echo GPU $CUDA_VISIBLE_DEVICES")
    done = run(host, "--python", "/opt/venv", "--gpus", "2,3", "--set", "workers=2", *command)
    assert sorted(re.findall(r"GPU (GPU.*)", done.stdout)) == [host.uuid(2), host.uuid(3)], done.stderr


@pytest.mark.full
def test_a_spec_that_has_only_indices_serves_and_one_that_lacks_the_gpu_is_named(host, cdi_engine):
    cdi_engine.list_gpus(by_uuid=False)
    assert gpus_in(run(host, "--gpus", "device=2", *GPUS).stdout) == [host.uuid(2)]
    cdi_engine.write("/etc/cdi/nvidia.json", cdi_spec(cdi_engine.engine.hook_folder).replace(host.uuid(2), "GPU-gone"))
    done = run(host, "--gpus", "device=2", *GPUS)
    assert done.returncode == 69, done.stderr
    assert "nvidia-ctk cdi generate" in done.stderr


@pytest.mark.full
def test_a_named_volume_is_kept_and_a_variable_names_a_folder(host):
    host.write("../data/a/row", "a row\n")
    volumes = [{"host": "${DATA}/a", "expand": True, "path": "/data"}, {"volume": "kept", "path": "/kept"}]
    host.write(
        "devices.yaml", json.dumps({"gpus": "none", "deploy": {"volumes": volumes, "memory": "1GiB", "cpus": 1}})
    )
    command = ("--", "sh", "-c", "cat /data/row >> /kept/rows; cat /kept/rows")
    assert "DATA is not set" in run(host, *command).stderr
    outputs = [run(host, *command, env={"DATA": host.root / "data"}).stdout for _ in range(2)]
    assert outputs == ["a row\n", "a row\na row\n"]


@pytest.mark.full
def test_a_missing_image_and_running_out_of_memory_are_named(host):
    missing = host.tflaunch("run", "--image", "localhost:1/absent:1", "--", "true")
    assert missing.returncode == 69, missing.stderr
    assert "cannot be pulled" in missing.stderr
    large = run(host, "--set", "deploy.memory=300MiB", "--", "python", "-c", "b'x' * 2**32")
    assert large.returncode == 137, large.stderr
    assert "deploy.memory" in large.stderr


@pytest.mark.full
def test_a_shuffle_buffer_that_fills_the_container_is_named_with_the_limit(host):
    script = "import tensorflow as tf\nrows = tf.data.Dataset.range(10**5).map(lambda n: tf.fill([2**17], n))\n"
    host.write("job.py", script + "next(iter(rows.shuffle(5000)))")
    killed = run(host, "--set", "deploy.memory=1GiB", "job.py")
    assert killed.returncode == 137, killed.stderr
    assert "limit of 1024 MiB" in killed.stderr
    assert "its largest process held up to" in killed.stderr
    assert "the shuffle buffer of 5,000 elements at" in killed.stderr
    assert "job.py:3 (an estimated 5000 MiB when full)" in killed.stderr


@pytest.mark.full
def test_compose_gets_the_gpu_through_cdi_and_the_other_form_fails(host, cdi_engine):
    def up(*flags):
        host.write("devices.yaml", json.dumps({"gpus": [2], "deploy": {"image": CPU_IMAGE, "command": GPUS}}))
        assert host.tflaunch("render", "compose", "-o", "compose.yaml", *flags).returncode == 0
        done = host.run("docker-compose", "up")
        host.run("docker-compose", "down", "--volumes")
        return done.stdout + done.stderr

    output = up("--cdi")
    assert gpus_in(output) == [host.uuid(2)], output
    assert ("render compose --cdi" if isinstance(cdi_engine, Podman) else "could not select device driver") in up()


@pytest.mark.full
def test_doctor_knows_the_engine_and_its_spec(host):
    findings = {
        finding["code"]: finding for finding in json.loads(host.tflaunch("doctor", "--json").stdout)["findings"]
    }
    assert findings["cdi"]["level"] == "ok"
    assert findings["engine"]["level"] == "ok"
    assert "with --cdi" in findings["engine"]["cause"]
