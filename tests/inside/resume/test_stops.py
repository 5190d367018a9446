"""A job that is stopped at any moment ends where an uninterrupted one does. After a signal, it repeats no step."""

import random
import signal
import time

import pytest

from tests.inside.resume.support import JOB, SAVING, all_steps, learnt, steps

STATUS = {signal.SIGTERM: 143, signal.SIGUSR1: -signal.SIGUSR1, signal.SIGKILL: -signal.SIGKILL}


@pytest.mark.versions(keras3=True, sample=True, every_keras=True, newest=False)
def test_an_older_keras_resumes_exactly(cpu, uninterrupted):
    assert cpu.tflaunch(*SAVING, JOB, "--stop-at", "second 1 2").returncode == 143
    finished = cpu.tflaunch(*SAVING, JOB)
    assert (steps(finished.stdout)[0], learnt(finished)) == ("second 1 3", uninterrupted)


@pytest.mark.slow
def test_sigterm_and_then_sigkill_during_a_save(cpu, uninterrupted):
    assert cpu.tflaunch(*SAVING, JOB, "--stop-at", "second 0 2").returncode == 143
    killed = cpu.tflaunch(*SAVING, "--set", "checkpoint.every=3 steps", JOB, "--die-in-save", "3")
    assert (killed.returncode, steps(killed.stdout)[0]) == (-signal.SIGKILL, "second 0 3")
    assert list(cpu.dir.glob("saved/.*.partial"))
    cpu.write("saved/notes.txt", "the user's own")

    finished = cpu.tflaunch(*SAVING, JOB)
    # The two whole saves were at the epoch's end and at step 6, unless a slow disk put them off.
    assert steps(finished.stdout) == all_steps()[-len(steps(finished.stdout)) :]
    assert (len(steps(finished.stdout)) <= 6, learnt(finished)) == (True, uninterrupted)
    assert "fit-0.ckpt: this fit had finished" in finished.stderr
    assert {row.split(",")[0] for row in (cpu.dir / "log.csv").read_text().split()} == {"epoch", "0", "1", "2"}
    assert [path.name for path in (cpu.dir / "saved").iterdir()] == ["notes.txt"]


@pytest.mark.slow
@pytest.mark.versions(keras3=True)
def test_all_workers_save_when_one_is_signalled_and_other_devices_can_go_on(machine):
    two = ("--set", "workers=2")
    expected = learnt(machine(None).tflaunch("run", "--set", "runtime.cpu_devices=2", JOB))
    cpu = machine(None)
    stopped = cpu.tflaunch(*SAVING, *two, JOB, "--stop-at", "second 1 2")
    assert (stopped.returncode, "worker 1 was told to stop" in stopped.stderr) == (75, True)
    finished = cpu.tflaunch(*SAVING, "--set", "runtime.cpu_devices=2", JOB)
    assert steps(stopped.stdout) + steps(finished.stdout) == all_steps()
    assert learnt(finished)["second"]["loss"] == pytest.approx(expected["second"]["loss"], abs=1e-4)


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
    ("layout", "stops"), [("one device", 4), *(pytest.param(each, 20, marks=pytest.mark.full) for each in LAYOUTS)]
)
def test_stops_at_random_moments(machine, layout, stops):
    epochs, options = 8 * stops, ["--set", LAYOUTS[layout], "--set", "checkpoint.every=3 steps"]
    arguments, everything = [JOB, "--epochs", epochs], all_steps(epochs)
    expected = learnt(machine(None).tflaunch("run", *options, *arguments))
    cpu, chance, next_step = machine(None), random.Random(1), 0
    for stop in range(stops):
        number = (signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1, None)[stop % 4]
        job = cpu.start(*SAVING, *options, *arguments, *([] if number else ["--die-in-save", chance.randint(1, 3)]))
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
