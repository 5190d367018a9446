"""Keeping CUDA_VISIBLE_DEVICES within the job's cards.

The script sees a machine that has only those cards: `os.environ` holds `0,1`, which it can parse and narrow. CUDA and
child processes get the UUIDs that those numbers stand for.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from tflaunch.inside import state
from tflaunch.inside.imports import after_import
from tflaunch.protocol.handoff import GROWTH_VARIABLE, PLAN_VARIABLE, VISIBLE_VARIABLE, cards_within

real_putenv = os.putenv
real_unsetenv = os.unsetenv
cards: list[str] = []


def guard() -> None:
    os.putenv = _putenv
    os.unsetenv = _unsetenv
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        setattr(os, name, _with_guarded_environment(getattr(os, name), 2))
    after_import("subprocess", _guard_popen)


def adopt_inherited() -> None:
    """Show the script the value that this process started with, as positions in the grant."""
    global cards
    uuids = state.plan.uuids
    cards = _within_grant(os.environ.get(VISIBLE_VARIABLE))
    os.environ[VISIBLE_VARIABLE] = ",".join(str(uuids.index(uuid)) for uuid in cards)


def _within_grant(value: str | None) -> list[str]:
    kept, outside = cards_within(value, state.plan.uuids)
    if outside and state.plan.uuids:
        state.notice(
            f"{state.script_place()}: {VISIBLE_VARIABLE}={value} counts within the job's {len(state.plan.uuids)} "
            f"GPU(s), from 0; ignoring {','.join(outside)}",
            "visibility",
        )
    return kept


def _putenv(name: Any, value: Any, /) -> None:
    global cards
    if os.fsdecode(name) == VISIBLE_VARIABLE:
        before, cards = cards, _within_grant(os.fsdecode(value))
        if len(cards) < len(before):
            state.notice(
                f"{state.script_place()}: {VISIBLE_VARIABLE}={os.fsdecode(value)!r} leaves "
                f"{len(cards)} of the job's {len(state.plan.uuids)} GPU(s)",
                "visibility",
            )
        value = ",".join(cards)
    real_putenv(name, value)


def _unsetenv(name: Any, /) -> None:
    if os.fsdecode(name) == VISIBLE_VARIABLE:
        _putenv(name, ",".join(state.plan.uuids))
    elif os.fsdecode(name) not in (PLAN_VARIABLE, GROWTH_VARIABLE):
        real_unsetenv(name)


def _guarded(environment: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    """A child's explicit environment, with the job's limits in it."""
    if environment is None:
        return None
    given = {os.fsdecode(name): value for name, value in environment.items()}
    limits = {PLAN_VARIABLE: state.plan.encode(), GROWTH_VARIABLE: str(state.plan.growth).lower()}
    value = given.get(VISIBLE_VARIABLE)
    return limits | given | {VISIBLE_VARIABLE: ",".join(cards if value is None else _within_grant(os.fsdecode(value)))}


def _with_guarded_environment(start: Callable[..., Any], position: int) -> Callable[..., Any]:
    @functools.wraps(start)
    def guarded_start(*args: Any, **kwargs: Any) -> Any:
        if "env" in kwargs:
            kwargs["env"] = _guarded(kwargs["env"])
        elif len(args) > position:
            args = (*args[:position], _guarded(args[position]), *args[position + 1 :])
        return start(*args, **kwargs)

    return guarded_start


def _guard_popen(subprocess: Any) -> None:
    subprocess.Popen.__init__ = _with_guarded_environment(subprocess.Popen.__init__, 11)
