"""The seeds of Python and NumPy, each set as its module is imported, so that the script's own calls win.

Without `runtime.seed`, a job may still have a shared seed: workers must shuffle and split their data alike, and so must
a run and the one that resumes it.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType

from tflaunch.inside.job import Job
from tflaunch.inside.watch.process import Process
from tflaunch.releases import release_of

GENERATORS = ("random", "numpy.random")


class SharedSeed:
    def __init__(self) -> None:
        self.in_use = False
        # This process's. The same process of another worker, or of the next run, has the same.
        self.value = 0
        # How many of NumPy's generators have been made without a seed.
        self.unseeded_generators = 0
        # The `seed` function of each generator that the script has not seeded itself.
        self.generators: dict[str, Callable[..., None]] = {}
        self.datasets = 0

    def stop(self) -> None:
        """For a script with its own strategy, which may count on each worker drawing other numbers."""
        self.in_use = False
        while self.generators:
            self.generators.popitem()[1](None)


class FixedSeed:
    """The seed for every generator. It is settled as a process starts, so that its forks keep it."""

    value: int | None = None


def install(job: Job) -> None:
    plan, fixed, shared = job.plan, job.state(FixedSeed), job.state(SharedSeed)
    # A pool of loaders with one seed would all draw the same "random" numbers.
    if job.is_helper_process():
        return
    # Deterministic kernels refuse to run without a seed.
    fixed.value = plan.seed or 0 if plan.seed is not None or plan.deterministic else None
    shared.in_use = fixed.value is None and plan.shared_seed is not None
    shared.value = job.state(Process).seed_from(plan.shared_seed or 0)
    if fixed.value is not None or shared.in_use:
        job.imports.after("numpy.random", _seed_new_generators, job)
        for name in GENERATORS:
            job.imports.after(name, _seed, job)


def start_over(job: Job, seed: int) -> None:
    """Put every generator as it would be in a new process with this `runtime.seed`."""
    from tflaunch.inside.compat import keras2, keras3

    job.state(FixedSeed).value, job.state(SharedSeed).unseeded_generators = seed, 0
    for name in filter(sys.modules.get, GENERATORS):
        sys.modules[name].seed(seed)
    if "tensorflow" in sys.modules:
        sys.modules["tensorflow"].random.set_seed(seed)
    for package in filter(sys.modules.get, ("keras", "tf_keras")):
        if release_of(getattr(sys.modules[package], "__version__", "2")) < (3,):
            keras2.forget_global_seeds(package)
        else:
            keras3.forget_global_seeds()


def _seed_new_generators(job: Job, numpy_random: ModuleType) -> None:
    """Such as `default_rng()`, or that of Optuna's sampler. In a fork they stay the system's."""
    import random

    from_system, pid = numpy_random.bit_generator.randbits, os.getpid()
    fixed, shared = job.state(FixedSeed), job.state(SharedSeed)

    def random_bits(count: int) -> int:
        seed = shared.value if shared.in_use else fixed.value
        if seed is None or os.getpid() != pid:
            return int(from_system(count))
        shared.unseeded_generators += 1
        return random.Random(f"{seed} {shared.unseeded_generators}").getrandbits(count)

    numpy_random.bit_generator.randbits = random_bits


def _seed(job: Job, generator: ModuleType) -> None:
    shared, seed = job.state(SharedSeed), generator.seed
    if (fixed := job.state(FixedSeed).value) is not None:
        seed(fixed)
    elif shared.in_use:
        seed(shared.value)
        shared.generators[generator.__name__] = seed

        @functools.wraps(seed)
        def seeded_by_script(*args: object, **kwargs: object) -> None:
            shared.generators.pop(generator.__name__, None)
            seed(*args, **kwargs)

        vars(generator)["seed"] = seeded_by_script
