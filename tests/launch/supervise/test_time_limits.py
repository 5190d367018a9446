"""`timeout.total`: the job saves if it can, ends with 124, and leaves nothing that holds its GPUs."""

import pytest

from tests.inside.resume.support import SAVING, learnt

DEAF = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(200)"


@pytest.mark.parametrize("workers", [1, 2])
def test_a_job_that_ignores_sigterm_is_killed_with_its_children_and_the_gpus_are_free(machine, workers):
    m = machine("dgx8")
    m.write(
        "devices.yaml", f"{{gpus: {{count: 1, among: [0, 1], exclusive: true}}, workers: {workers}, strategy: none}}"
    )
    command = ("--", "sh", "-c", f"python -c '{DEAF}' & sleep 200")
    finished = m.tflaunch("run", "--timeout", "1s", "--set", "deploy.grace=1s", *command)
    assert finished.returncode == 124
    assert "has run for 1 s, which is its timeout.total" in finished.stderr
    assert m.tflaunch("run", "--", "true").returncode == 0


def test_a_job_that_ends_in_time_keeps_its_status(cpu):
    cpu.write("devices.yaml", "timeout: 1h")
    assert cpu.tflaunch("run", "--", "sh", "-c", "exit 3").returncode == 3


def test_a_time_needs_a_unit(cpu):
    finished = cpu.tflaunch("run", "--timeout", "90", "--", "true")
    assert finished.returncode == 78
    assert "90s or 90m" in finished.stderr


def test_each_trial_of_a_sweep_has_the_limit(cpu):
    cpu.write("devices.yaml", "{gpus: none, timeout: 2s, sweep: {over: {seconds: [0, 200]}}}")
    finished = cpu.tflaunch("sweep", "--", "sleep", "{seconds}")
    assert finished.returncode != 0
    assert "succeeded" in finished.stdout + finished.stderr
    assert "124" in finished.stdout + finished.stderr


@pytest.mark.full
def test_a_fit_is_saved_and_goes_on_to_the_uninterrupted_weights(machine):
    script = """
    import json, os, posix, time, keras, numpy as np
    keras.utils.set_random_seed(0)
    rows = np.random.rand(400, 2).astype("float32")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")

    def dawdle(step, logs):
        if step == 50 and posix.environ.get(b"SLOW"):
            time.sleep(8)

    pause = keras.callbacks.LambdaCallback(on_train_batch_begin=dawdle)
    model.fit(rows, rows[:, :1], batch_size=4, verbose=0, callbacks=[pause])
    print(json.dumps({"weights": model.get_weights()[0].tolist()}))
    """
    cpu = machine(None)
    job = cpu.write("job.py", script)
    assert cpu.tflaunch(*SAVING, "--set", "timeout.stall=3s", job, env={"SLOW": 1}).returncode == 124
    finished = cpu.tflaunch(*SAVING, job)
    assert "had done 0 of 1 epochs and 51 step(s)" in finished.stderr
    assert learnt(finished) == learnt(cpu.run("python", job))
