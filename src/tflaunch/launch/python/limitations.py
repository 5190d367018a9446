"""What a job loses where tflaunch's start-up hook does not run: everything but the GPUs and growth."""

from __future__ import annotations

from msgspec.structs import replace

from tflaunch.launch.python.interpreter import Interpreter
from tflaunch.plan.cluster import Cluster
from tflaunch.plan.model import Plan
from tflaunch.protocol.errors import SpecError
from tflaunch.releases import release_of
from tflaunch.spec.load import LoadedSpec
from tflaunch.spec.model import Runtime, Spec, Strategy
from tflaunch.spec.section import as_document

OLDEST_PYTHON = (3, 8)
SET_BY_VARIABLES = ("threads", "allocator")


def refuse_old_python(loaded: LoadedSpec, cluster: Cluster | None, python: Interpreter | None) -> None:
    if python and release_of(python.version) < OLDEST_PYTHON and (needed := _keys_for_hook(loaded.spec, cluster)):
        own_cluster = "; if the script joins the workers itself, set `strategy: none`" if "workers" in needed else ""
        raise SpecError(
            f"{' and '.join(map(loaded.where, needed))} cannot be applied: {_why_no_hook(python)}",
            f"name a newer Python with --python, or set only `gpus` and `memory.growth`{own_cluster}",
        )


def as_applied(
    plan: Plan, loaded: LoadedSpec, python: Interpreter | None, trace: str | None = None
) -> tuple[Plan, LoadedSpec]:
    """What to show of the plan and the spec: without what this Python would not apply, and with a warning of that."""
    if not (warning := no_hook_warning(loaded.spec, plan, python, trace)):
        return plan, loaded
    gpus = tuple(
        replace(gpu, limit_mib=None, devices=(f"/GPU:{plan.gpus_of(gpu.worker).index(gpu)}",)) for gpu in plan.gpus
    )
    memory, warnings = replace(plan.memory, limit=None, split=1), (*plan.warnings, warning)
    return (
        replace(plan, gpus=gpus, memory=memory, strategy="none", precision=None, warnings=warnings),
        replace(loaded, spec=replace(loaded.spec, strategy=Strategy(), runtime=Runtime())),
    )


def no_hook_warning(spec: Spec, plan: Plan, python: Interpreter | None, trace: str | None = None) -> str | None:
    if not python or python.has_hook:
        return None
    return f"{_why_no_hook(python)}, so only the choice of GPUs and memory growth apply{not_applied(spec, plan, trace)}"


def not_applied(spec: Spec, plan: Plan, trace: str | None) -> str:
    """The end of a warning, or nothing if variables alone apply all of the spec."""
    lost = _keys_for_hook(spec, plan.cluster)
    if any(gpu.limit_mib for gpu in plan.gpus) and spec.memory.split == 1:
        lost.append("memory.limit")
    if plan.strategy != "none":
        lost.append("strategy")
    if trace:
        lost.append("--trace")
    return f"; not applied: {', '.join(dict.fromkeys(lost))}" if lost else ""


def _keys_for_hook(spec: Spec, cluster: Cluster | None) -> list[str]:
    """The keys that the spec sets and that only the hook can apply."""
    used = {
        "memory.limit": spec.memory.limit,
        "memory.split": spec.memory.split > 1,
        "memory.microbatch": spec.memory.microbatch != 1,
        "timeout.stall": spec.timeout.stall,
        "strategy": spec.strategy.kind not in ("auto", "none"),
        # With `strategy: none`, the workers only run side by side, or the script joins them itself.
        "workers": (spec.workers.count > 1 or (cluster and cluster.peers[1:])) and spec.strategy.kind != "none",
        "checkpoint.dir": spec.checkpoint.dir,
    }
    runtime = [f"runtime.{key}" for key in as_document(spec.runtime) if key not in SET_BY_VARIABLES]
    return [key for key, value in used.items() if value] + runtime


def _why_no_hook(python: Interpreter) -> str:
    if release_of(python.version) < OLDEST_PYTHON:
        return f"{python.executable} is Python {python.version}, and tflaunch's start-up hook needs 3.8 or later"
    return f"{python.executable} does not load tflaunch's start-up hook (as with -S, -I or -E)"
