"""Arming a Python process of the job, before any of the user's code. Nothing here imports TensorFlow."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from types import ModuleType

from tflaunch.inside import state, visibility
from tflaunch.inside.imports import around_import
from tflaunch.protocol import cuda
from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.handoff import Handoff, read_handoff


def arm() -> None:
    """Called by tflaunch.pth, by boot/sitecustomize.py, or by both."""
    if not state.armed and (plan := read_handoff(os.environ)):
        state.take_over_failures()
        adopt(plan)


def adopt(plan: Handoff) -> None:
    from tflaunch.inside import settings

    state.plan = plan
    if not state.armed:
        state.armed = True
        visibility.guard()
        around_import("tensorflow", _importing_tensorflow)
        around_import("keras", _sparing_the_collector)
    visibility.adopt_inherited()
    settings.install()


@contextlib.contextmanager
def _importing_tensorflow(module: ModuleType) -> Iterator[None]:
    from tflaunch.inside import cache, devices, hooks, noise, strategies

    if module.__file__ is None:  # A stray folder named tensorflow, and no TensorFlow.
        yield
        return
    site = os.path.dirname(os.path.dirname(module.__file__))
    if visibility.cards and (problem := cuda.library_problem(site)):
        devices.give_up_or_fall_back(problem)
    versions = cuda.installed_versions(site)
    try:
        hooks.install(versions)
    except SpecError as error:
        state.fail(error)
    cache.enable(versions)
    with noise.without_information_lines(), _sparing_the_collector(module):
        yield
    strategies.enter_script_scope()


def _sparing_the_collector(_: ModuleType) -> contextlib.AbstractContextManager[None]:
    from tflaunch.inside.collector import sparing_imported_objects

    return sparing_imported_objects()
