"""Real searches and k-fold loops, stopped at random moments, give each trial the uninterrupted run's score."""

import random
import signal
import time

import pytest

from tests.inside.resume.support import JOBS, SAVING, learnt

KINDS = ("tuner", "optuna_in_memory", "optuna_in_a_file", "folds_of_arrays", "folds_of_a_dataset")


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_each_trial_gets_its_own_score(machine, kind):
    job = [JOBS / "searches.py", kind]
    plain = machine(None).run("python", *job)
    assert plain.returncode == 0, plain.stderr
    cpu, chance, total, trained = machine(None), random.Random(kind), plain.stdout.count("step\n"), 0
    numbers = [signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1]
    for number in numbers:
        with (cpu.dir / "errors").open("w+") as errors:
            search = cpu.start(*SAVING, *job, stderr=errors)
            # The first stop comes after the first trial, so that there is a finished fit to take for another.
            for _ in range(chance.randint(1, 8) + (0 if trained else total // 3)):
                assert "step\n" in iter(search.stdout.readline, ""), (cpu.dir / "errors").read_text()
                trained += 1
            time.sleep(chance.uniform(0, 0.02))
            search.send_signal(number)
            trained += search.stdout.read().count("step\n")
            assert search.wait(60) != 0
    finished = cpu.tflaunch(*SAVING, *job)
    assert learnt(finished) == learnt(plain)
    # A kill loses the epoch in progress, and the one before it if that is still being written.
    # A pruned trial does the four steps of its last epoch again.
    repeats = 10 + 4 * len(numbers) * plain.stdout.count("PRUNED")
    assert total <= trained + finished.stdout.count("step\n") <= total + repeats
    assert list((cpu.dir / "saved").iterdir()) == []


@pytest.mark.slow
def test_a_tuner_stopped_within_a_trial_and_between_two_gets_its_scores_and_leaves_no_checkpoint(machine):
    job, cpu = [JOBS / "searches.py", "tuner"], machine(None)
    assert cpu.tflaunch(*SAVING, *job, env={"STOP_AT": 18}).returncode == 143
    between = cpu.tflaunch(*SAVING, *job, env={"STOP_AT_MODEL": 2})
    assert between.returncode == 143
    assert between.stdout.count("step\n") == 6
    finished = cpu.tflaunch(*SAVING, *job)
    assert learnt(finished) == learnt(machine(None).run("python", *job))
    assert "is kept" not in finished.stderr
    assert list((cpu.dir / "saved").iterdir()) == []


@pytest.mark.full
def test_a_search_that_is_seeded_only_once_goes_on_from_within_a_trial(machine):
    job, cpu = [JOBS / "searches.py", "tuner_seeded_once"], machine(None)
    assert cpu.tflaunch(*SAVING, *job, env={"STOP_AT": 18}).returncode == 143
    finished = cpu.tflaunch(*SAVING, *job)
    assert learnt(finished) == learnt(machine(None).run("python", *job))
    assert "had done 1 of 3 epochs and 2 step(s)" in finished.stderr
