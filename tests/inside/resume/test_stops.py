"""A job that is stopped at any moment ends where an uninterrupted one does. After a signal, it repeats no step."""

import random
import signal
import time

import pytest

from tests.inside.resume.support import JOB, SAVING, all_steps, learnt, steps, stopping

STATUS = {signal.SIGTERM: 143, signal.SIGUSR1: -signal.SIGUSR1, signal.SIGKILL: -signal.SIGKILL}


@pytest.mark.versions(keras3=True, sample=True, newest=False)
def test_an_older_keras_resumes_exactly(cpu, uninterrupted):
    assert cpu.tflaunch(*SAVING, JOB, **stopping("--stop-at", "second 1 2")).returncode == 143
    finished = cpu.tflaunch(*SAVING, JOB)
    assert steps(finished.stdout)[0] == "second 1 3"
    assert learnt(finished) == uninterrupted


@pytest.mark.slow
@pytest.mark.full
def test_sigterm_and_then_sigkill_during_a_save(cpu, uninterrupted):
    assert cpu.tflaunch(*SAVING, JOB, **stopping("--stop-at", "second 0 2")).returncode == 143
    killed = cpu.tflaunch(*SAVING, "--set", "checkpoint.every=3 steps", JOB, **stopping("--die-in-save", "3"))
    assert killed.returncode == -signal.SIGKILL
    assert steps(killed.stdout)[0] == "second 0 3"
    assert list(cpu.dir.glob("saved/.*.partial"))
    cpu.write("saved/notes.txt", "the user's own")

    finished = cpu.tflaunch(*SAVING, JOB)
    # The two whole saves were at the epoch's end and at step 6, unless a slow disk put them off.
    assert steps(finished.stdout) == all_steps()[-len(steps(finished.stdout)) :]
    assert len(steps(finished.stdout)) <= 6
    assert learnt(finished) == uninterrupted
    assert "fit-0.ckpt: this fit had finished" in finished.stderr
    assert {row.split(",")[0] for row in (cpu.dir / "log.csv").read_text().split()} == {"epoch", "0", "1", "2"}
    assert [path.name for path in (cpu.dir / "saved").iterdir()] == ["notes.txt"]


@pytest.mark.slow
@pytest.mark.versions(keras3=True)
def test_all_workers_save_when_one_is_signalled_and_other_devices_can_go_on(machine):
    two = ("--set", "workers=2")
    expected = learnt(machine(None).tflaunch("run", "--set", "runtime.cpu_devices=2", JOB))
    cpu = machine(None)
    stopped = cpu.tflaunch(*SAVING, *two, JOB, **stopping("--stop-at", "second 1 2"))
    assert stopped.returncode == 75
    assert "worker 1 was told to stop" in stopped.stderr
    finished = cpu.tflaunch(*SAVING, "--set", "runtime.cpu_devices=2", JOB)
    assert steps(stopped.stdout) + steps(finished.stdout) == all_steps()
    assert learnt(finished)["second"]["loss"] == pytest.approx(expected["second"]["loss"], abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("status", [0, 99])
def test_a_fit_that_the_script_ends_on_a_schedulers_warning_has_not_finished(cpu, status):
    script = """
        import os, posix, signal, sys, time, keras, numpy as np
        warned = []
        signal.signal(signal.SIGUSR1, lambda *_: warned.append(True))
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")

        def end_if_warned(epoch, logs):
            print(epoch)
            if epoch == 1:
                os.kill(os.getppid(), signal.SIGUSR1)
                while not warned:
                    time.sleep(0.01)
                model.stop_training = True

        ending = keras.callbacks.LambdaCallback(on_epoch_end=end_if_warned)
        model.fit(np.ones((4, 1)), np.ones((4, 1)), epochs=4, verbose=0, callbacks=[ending])
        sys.exit(int(posix.environ[b"STATUS"]))
    """
    warned = cpu.tflaunch(*SAVING, cpu.write("job.py", script), env={"STATUS": status})
    assert warned.returncode == status
    assert warned.stdout.split() == ["0", "1"]
    assert cpu.tflaunch(*SAVING, cpu.dir / "job.py", env={"STATUS": 0}).stdout.split() == ["2", "3"]


@pytest.mark.full
@pytest.mark.parametrize(
    "settings", [["workers=2"], ["runtime.cpu_devices=2", "strategy.scope=script"]], ids=["workers", "scope"]
)
def test_a_dataset_that_is_decoded_resumes_on_several_replicas(cpu, settings):
    script = """
        import json, os, posix, signal, keras, numpy as np, tensorflow as tf, tflaunch
        keras.utils.set_random_seed(0)
        x = np.random.normal(size=(40, 3)).astype("float32")
        dataset = tf.data.Dataset.from_tensor_slices(x).shuffle(40).map(lambda row: (row, tf.sin(row[:1]))).batch(8)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")

        def step(batch, logs):
            print("first", int(model.optimizer.iterations.numpy()), flush=True)
            if model.optimizer.iterations.numpy() == int(posix.environ[b"STOP_AT"]) and tflaunch.is_chief():
                os.kill(os.getpid(), signal.SIGTERM)

        watch = keras.callbacks.LambdaCallback(on_train_batch_end=step)
        print(json.dumps(model.fit(dataset, epochs=3, verbose=0, shuffle=False, callbacks=[watch]).history))
    """
    options = [word for each in settings for word in ("--set", each)]
    check_a_stop_after_eight_steps(cpu, [*options, cpu.write("job.py", script)], stop_at=8)


def check_a_stop_after_eight_steps(cpu, job, stop_at):
    expected = cpu.tflaunch("run", *job, env={"STOP_AT": -1})
    stopped, finished = (cpu.tflaunch(*SAVING, *job, env={"STOP_AT": stop_at}) for _ in range(2))
    assert len(steps(stopped.stdout)) == 8, stopped.stderr
    assert steps(stopped.stdout) + steps(finished.stdout) == steps(expected.stdout), finished.stderr
    assert learnt(finished) == learnt(expected)


@pytest.mark.full
@pytest.mark.parametrize("setting", ["runtime.cpu_devices=2", "workers=2"])
def test_a_hand_written_loop_resumes_on_several_replicas(cpu, setting):
    script = """
        import json, os, posix, signal, keras, numpy as np, tensorflow as tf, tflaunch
        strategy = tflaunch.strategy()
        keras.utils.set_random_seed(0)
        x = np.random.normal(size=(40, 3)).astype("float32")
        batches = iter(tf.data.Dataset.from_tensor_slices(x).shuffle(40, seed=0).batch(8).repeat())
        with strategy.scope():
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            optimizer = keras.optimizers.Adam(0.1)

        def replica_step(rows):
            rows = rows[tf.distribute.get_replica_context().replica_id_in_sync_group :: 2]
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((model(rows) - rows[:, :1]) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

        train_step = tf.function(lambda rows: strategy.run(replica_step, (rows,)))
        for step in tflaunch.steps(12, model=model, optimizer=optimizer):
            train_step(next(batches))
            print("first", step, flush=True)
            if step == int(posix.environ[b"STOP_AT"]) and tflaunch.is_chief():
                os.kill(os.getpid(), signal.SIGTERM)
        print(json.dumps({"kernel": model.get_weights()[0].tolist()}))
    """
    check_a_stop_after_eight_steps(cpu, ["--set", setting, cpu.write("job.py", script)], stop_at=7)


@pytest.mark.slow
def test_a_trainer_under_a_shell_gets_to_save(cpu):
    job = cpu.start(*SAVING, "--", "sh", "-c", f"python {JOB} --epochs 10000; echo not reached")
    assert "second 0 1\n" in job.stdout
    job.terminate()
    assert job.wait(60) == 143
    assert not list(cpu.dir.glob("saved/.*.partial"))
    assert "saved step" in job.stderr.read()


LAYOUTS = {"one device": "strategy=none", "two replicas": "runtime.cpu_devices=2", "two workers": "workers=2"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "stops"), [("one device", 2), *(pytest.param(each, 20, marks=pytest.mark.full) for each in LAYOUTS)]
)
def test_stops_at_random_moments(machine, layout, stops):
    epochs, options = 8 * stops, ["--set", LAYOUTS[layout], "--set", "checkpoint.every=3 steps"]
    arguments, everything = [JOB, "--epochs", epochs], all_steps(epochs)
    expected = learnt(machine(None).tflaunch("run", *options, *arguments))
    cpu, chance, next_step = machine(None), random.Random(1), 0
    for stop in range(stops):
        number = (signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1, None)[stop % 4]
        job = cpu.start(
            *SAVING, *options, *arguments, **stopping(*([] if number else ["--die-in-save", chance.randint(1, 3)]))
        )
        # Four lines are an epoch. None at all puts a kill in the start or in the replay.
        lines = [job.stdout.readline() for _ in range(chance.randrange(number != signal.SIGKILL, 10))]
        if number:
            time.sleep(chance.uniform(0, 0.05 if lines else 4))
            job.send_signal(number)
        done = steps("".join(lines) + job.stdout.read())
        assert job.wait(60) in ([STATUS[number]] if number else [-signal.SIGKILL, 75]), job.stderr.read()
        if done and next_step is not None:
            assert done[0] == everything[next_step]
        if number in (signal.SIGTERM, signal.SIGUSR1):
            next_step = everything.index(done[-1]) + 1
        elif done:
            next_step = None
    finished = cpu.tflaunch(*SAVING, *options, *arguments)
    assert 0 < len(steps(finished.stdout)) < len(everything)
    assert learnt(finished) == expected
