"""A stopped job resumes, and ends where an uninterrupted one does."""

import json
import random
import shutil
import signal
import time
import zipfile

import pytest

from tests.support import ROOT, Machine

JOB = ROOT / "tests/resumable.py"
VERSION_1 = ROOT / "tests/stored/checkpoints-v1"
SAVING = ["run", "--set", "checkpoint.dir=saved"]


def learnt(finished, status=0):
    assert finished.returncode == status, finished.stderr
    return json.loads("{" + finished.stdout.splitlines()[-1].partition("{")[2])


def steps(finished):
    return [line for line in finished.stdout.splitlines() if "{" not in line]


def stop_at(machine, step, *options, number=signal.SIGTERM):
    job = machine.start(*SAVING, *options, JOB, "--pause-at", step)
    assert any(line.strip().endswith(step) for line in job.stdout), job.stderr.read()
    job.send_signal(number)
    return job.wait(20)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, release):
    return learnt(release.use_on(Machine(tmp_path_factory.mktemp("plain"), None, None)).run("python", JOB))


@pytest.mark.versions(keras3=True, sample=True, every_keras=True, newest=False)
def test_an_older_keras_resumes_exactly(cpu, uninterrupted):
    assert stop_at(cpu, "second 1 2") == 143
    finished = cpu.tflaunch(*SAVING, JOB)
    assert (steps(finished)[0], learnt(finished)) == ("second 1 0", uninterrupted)


@pytest.mark.slow
def test_sigterm_and_then_sigkill_during_a_save(cpu, uninterrupted):
    assert stop_at(cpu, "second 1 2") == 143
    killed = cpu.tflaunch(*SAVING, JOB, "--die-in-save", "2")
    assert (killed.returncode, steps(killed)[0]) == (-signal.SIGKILL, "second 1 0")
    assert list(cpu.dir.glob("saved/.*.partial"))
    cpu.write("saved/notes.txt", "the user's own")

    finished = cpu.tflaunch(*SAVING, JOB)
    assert steps(finished) == [f"second 2 {batch}" for batch in range(4)]
    assert learnt(finished) == uninterrupted
    assert "fit-0.ckpt: this fit had finished" in finished.stderr
    assert {row.split(",")[0] for row in (cpu.dir / "log.csv").read_text().split()} == {"epoch", "0", "1", "2"}
    assert [path.name for path in (cpu.dir / "saved").iterdir()] == ["notes.txt"]


def test_version_1_checkpoints_resume_and_are_kept_until_the_job_exits_0(cpu, uninterrupted):
    shutil.copytree(VERSION_1, cpu.dir / "saved")
    finished = cpu.tflaunch(*SAVING, JOB, "--status", "5")
    assert steps(finished)[0] == "second 1 0"
    # The stored epochs were computed on another processor.
    assert learnt(finished, 5)["second"]["loss"] == pytest.approx(uninterrupted["second"]["loss"], abs=1e-4)
    assert sorted(path.name for path in cpu.dir.glob("saved/fit*")) == ["fit-0.ckpt", "fit-1.ckpt"]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:500])


def from_the_future(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("state.json", json.dumps({"dict": [["format", "tflaunch-checkpoint"], ["version", 99]]}))


@pytest.mark.parametrize(
    ("damage", "arguments", "said"),
    [
        (
            None,
            ["--units", "6"],
            "a different model: number 0 of its variables is float32[4, 5], and here float32[4, 6]",
        ),
        (cut_short, [], "cannot be read"),
        (from_the_future, [], "format version 99"),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(cpu, damage, arguments, said):
    shutil.copytree(VERSION_1, cpu.dir / "saved")
    if damage:
        damage(cpu.dir / "saved/fit-0.ckpt")
    before = {path: path.read_bytes() for path in cpu.dir.glob("saved/fit*")}
    finished = cpu.tflaunch(*SAVING, JOB, *arguments)
    assert (finished.returncode, finished.stdout) == (78, "")
    assert said in finished.stderr
    assert {path: path.read_bytes() for path in cpu.dir.glob("saved/fit*")} == before


def test_another_jobs_success_leaves_these_checkpoints(cpu):
    shutil.copytree(VERSION_1, cpu.dir / "saved")
    assert cpu.tflaunch(*SAVING, "--", "true").returncode == 0
    assert len(list(cpu.dir.glob("saved/fit*"))) == 2


def test_two_jobs_cannot_share_a_folder(cpu):
    cpu.start(*SAVING, "--", "sh", "-c", "echo ready; exec cat").stdout.readline()
    finished = cpu.tflaunch(*SAVING, "--", "true")
    assert (finished.returncode, "another job is using" in finished.stderr) == (75, True)


def test_a_folder_that_cannot_be_made_is_refused_at_the_start(cpu):
    cpu.write("saved", "a file")
    finished = cpu.tflaunch(*SAVING, "--", "echo", "ran")
    assert (finished.returncode, finished.stdout, "cannot write to" in finished.stderr) == (78, "", True)


@pytest.mark.slow
@pytest.mark.versions(keras3=True)
def test_a_fit_that_stopped_early_or_gains_epochs(cpu):
    script = """
        import sys, keras, numpy as np
        keras.utils.set_random_seed(0)
        rows = np.random.normal(size=(20, 2))
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("adam", "mse")
        stop = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", int(model.optimizer.iterations) == 6)
        )
        early = model.fit(rows, rows[:, 0], batch_size=5, epochs=9, verbose=0, callbacks=[stop])
        later = model.fit(rows, rows[:, 0], batch_size=5, epochs=int(sys.argv[1]), verbose=0)
        print(early.epoch, later.epoch, int(model.optimizer.iterations), model.get_weights())
        sys.exit(1)
    """
    cpu.write("job.py", script)
    assert cpu.tflaunch(*SAVING, "job.py", "2").stdout.startswith("[0, 1] [0, 1] 14")
    resumed = cpu.tflaunch(*SAVING, "job.py", "4")
    assert resumed.stdout == cpu.run("python", "job.py", "4").stdout
    assert "had done 2 of 4 epochs" in resumed.stderr
    assert "has 4 epochs, and this fit asks for 3" in cpu.tflaunch(*SAVING, "job.py", "3").stderr


@pytest.mark.slow
@pytest.mark.versions(keras3=True)
def test_each_kind_of_input_resumes_at_its_place(cpu):
    script = """
        import contextlib, os, keras, numpy as np
        keras.utils.set_random_seed(0)
        x = np.random.normal(size=(40, 2))

        class Shuffled(keras.utils.PyDataset):
            order = np.arange(40)
            def __len__(self): return 4
            def __getitem__(self, n): return x[self.order[n::4]], x[self.order[n::4], 0]
            def on_epoch_end(self): self.order = np.random.permutation(40)

        class Eager(keras.layers.Layer):
            def call(self, rows): return rows + 0 * rows.numpy().sum()
            def compute_output_shape(self, shape): return shape

        def stop(epoch, logs):
            if epoch == 2 and "STOP" in os.environ:
                raise InterruptedError

        for rate, first, options in [
            (0.01, keras.layers.Identity(), dict(x=x, y=x[:, 0], batch_size=8, steps_per_epoch=2)),
            (0.02, keras.layers.Identity(), dict(x=Shuffled(), validation_data=Shuffled())),
            (0.03, Eager(), dict(x=x, y=x[:, 0], batch_size=8)),
        ]:
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((2,)), first, keras.layers.Dense(1)])
            model.compile(keras.optimizers.Adam(rate), "mse", run_eagerly=isinstance(first, Eager))
            with contextlib.suppress(InterruptedError):
                model.fit(**options, epochs=4, verbose=0, callbacks=keras.callbacks.LambdaCallback(on_epoch_begin=stop))
            print(model.get_weights())
        raise SystemExit(1)
    """
    cpu.write("job.py", script)
    cpu.tflaunch(*SAVING, "job.py", env={"STOP": "1"})
    resumed = cpu.tflaunch(*SAVING, "job.py")
    assert resumed.stderr.count("had done 2 of 4") == 3, resumed.stderr
    assert resumed.stdout == cpu.run("python", "job.py").stdout


@pytest.mark.slow
def test_an_unseeded_rerun_keeps_its_split_and_finds_its_fold_when_it_skips_others(cpu):
    script = """
        import os, pathlib, sys, keras, numpy as np
        folds = np.random.permutation(30).reshape(3, 10, 1)
        print(folds.tolist(), list(set("abcdefgh")))
        for number, rows in enumerate(folds):
            if os.path.exists(f"done-{number}"):
                continue
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile(keras.optimizers.Adam(float(sys.argv[2])), "mse")
            def begin(epoch, logs):
                print(number, epoch) if f"{number} {epoch}" != sys.argv[1] else sys.exit(1)
            model.fit(rows, rows, epochs=2, verbose=0, callbacks=keras.callbacks.LambdaCallback(on_epoch_begin=begin))
            pathlib.Path(f"done-{number}").touch()
    """
    cpu.write("job.py", script)
    first = cpu.tflaunch(*SAVING, "job.py", "1 1", "0.1").stdout.splitlines()
    changed = cpu.tflaunch(*SAVING, "job.py", "never", "0.2")
    assert (changed.returncode, "differs in its learning rate" in changed.stderr) == (78, True)
    second = cpu.tflaunch(*SAVING, "job.py", "never", "0.1").stdout.splitlines()
    assert first[0] == second[0]
    assert (first[1:], second[1:]) == (["0 0", "0 1", "1 0"], ["1 1", "2 0", "2 1"])
    assert list((cpu.dir / "saved").iterdir()) == []


@pytest.mark.slow
def test_a_script_that_ends_its_fit_on_sigterm_has_not_finished(cpu):
    script = """
        import os, signal, sys, time, keras, numpy as np
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        signal.signal(signal.SIGTERM, lambda *_: setattr(model, "stop_training", True))

        def be_preempted(epoch, logs):
            if epoch == 1 and sys.argv[1:]:
                os.kill(os.getppid(), signal.SIGTERM)
                while not model.stop_training:
                    time.sleep(0.01)

        preempt = keras.callbacks.LambdaCallback(on_epoch_begin=be_preempted)
        model.fit(np.ones((4, 1)), np.ones((4, 1)), batch_size=2, epochs=3, verbose=0, callbacks=[preempt])
        print(int(model.optimizer.iterations))
    """
    cpu.write("job.py", script)
    assert cpu.tflaunch(*SAVING, "job.py", "preempted").stdout == "3\n"
    resumed = cpu.tflaunch(*SAVING, "job.py")
    assert (resumed.stdout, "had done 1 of 3" in resumed.stderr) == ("6\n", True)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["workers=2", "runtime.cpu_devices=2"])
@pytest.mark.versions(keras3=True)
def test_several_replicas_resume(machine, setting):
    expected = learnt(machine(None).tflaunch("run", "--set", setting, JOB))
    cpu = machine(None)
    assert stop_at(cpu, "second 1 2", "--set", setting) == 143
    finished = cpu.tflaunch(*SAVING, "--set", setting, JOB)
    assert steps(finished)[0].endswith("second 1 0")
    assert learnt(finished) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("kills", "steps_kept"), [(6, 4), pytest.param(20, 32, marks=pytest.mark.full)])
def test_kills_at_random_moments(machine, kills, steps_kept):
    arguments = [JOB, "--epochs", "60"]
    expected = learnt(machine(None).run("python", *arguments))
    cpu, chance = machine(None), random.Random(1)
    for kill in range(kills):
        job = cpu.start(*SAVING, *arguments)
        assert "tflaunch" in job.stderr.readline()
        # No line at all puts the kill in the start or the replay; four lines are an epoch.
        lines = chance.randrange(10)
        for _ in range(lines):
            assert job.stdout.readline(), job.stderr.read()
        time.sleep(chance.uniform(0, 0.05 if lines else 1.5))
        number = (signal.SIGTERM, signal.SIGKILL)[kill % 2]
        job.send_signal(number)
        assert job.wait(20) in (128 + number, -number)
    finished = cpu.tflaunch(*SAVING, *arguments)
    assert 0 < len(steps(finished)) <= (2 + 60) * 4 - steps_kept
    assert learnt(finished) == expected
