"""Arming a Python process of the job, before any of the user's code. Nothing here imports TensorFlow.

docs/development.md explains the order of the hooks.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from types import ModuleType

from tflaunch.inside.devices import leases, nvidia_smi, visibility
from tflaunch.inside.job import Job
from tflaunch.inside.runtime import seeds
from tflaunch.protocol.errors import TflaunchError
from tflaunch.protocol.handoff import PLAN_VARIABLE, VISIBLE_VARIABLE, Handoff, read_handoff

JOB = Job()


def arm() -> None:
    """Called by tflaunch.pth, by boot/sitecustomize.py, or by both."""
    if JOB.armed_pid is not None:
        return
    try:
        plan = read_handoff(os.environ)
    except TflaunchError as error:
        JOB.fail(error)
    if plan:
        JOB.notices.take_over_failures()
        adopt(JOB, plan)
        JOB.imports.after("_pytest.config", _add_pytest_plugin)


def _add_pytest_plugin(config: ModuleType) -> None:
    """A Python where tflaunch is not installed has no entry point for it."""
    vars(config)["default_plugins"] = (*config.default_plugins, "tflaunch.testing")


def narrow(job: Job, plan: Handoff) -> None:
    """Keep to a part of the job's GPUs, in this process and its children."""
    job.plan, job.visible_gpus = plan, plan.uuids
    os.environ.update({PLAN_VARIABLE: plan.encode(), VISIBLE_VARIABLE: ",".join(plan.uuids)})
    adopt(job, plan)


def adopt(job: Job, plan: Handoff) -> None:
    """Follow this plan from now on. `configure()` may replace the one that the process started with."""
    job.plan = plan
    if job.armed_pid is None:
        job.armed_pid = os.getpid()
        visibility.guard(job)
        nvidia_smi.watch(job)
        leases.pass_to_children(job)
        if plan.fingerprint_log or plan.trial_log:
            from tflaunch.inside.watch import hooks

            hooks.watch(job)
    visibility.adopt_inherited(job)
    seeds.install(job)
    job.imports.around("tensorflow", _prepare_for_tensorflow, job)
    for library in ("tensorflow", "keras", "tf_keras"):
        job.imports.after(library, _apply_features, job)
    for binding in ("pynvml", "py3nvml"):
        job.imports.after(binding, _apply_nvml_features, job)


@contextlib.contextmanager
def _prepare_for_tensorflow(job: Job, module: ModuleType) -> Iterator[None]:
    from tflaunch.inside.devices import presence
    from tflaunch.inside.runtime import cache, log_level
    from tflaunch.inside.watch import crashes
    from tflaunch.protocol import software

    crashes.show_stack(job)
    if difference := software.log_and_compare(job.plan):
        job.fail(difference)
    if module.__file__:
        site = os.path.dirname(os.path.dirname(module.__file__))
        presence.check_libraries(job, site)
        cache.enable(job, site)
    with log_level.without_information_lines(job.plan):
        yield


def _apply_features(job: Job, library: ModuleType) -> None:
    from tflaunch.inside import features

    if hasattr(library, "__version__"):  # Not a stray folder of that name.
        features.apply_to(job, library)


def _apply_nvml_features(job: Job, binding: ModuleType) -> None:
    from tflaunch.inside import features

    features.apply_to_nvml(job, binding.__name__)
