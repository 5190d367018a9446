"""Which hooks into TensorFlow and Keras this plan needs."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping

from tflaunch.inside import cluster, devices, private, saving, seeds, settings, state, strategies, trace
from tflaunch.protocol import cuda
from tflaunch.protocol.errors import SpecError

_installed = False


def install(versions: dict[str, str]) -> None:
    """`versions` are those of the distributions beside TensorFlow."""
    global _installed
    if _installed:
        return
    plan = state.plan
    for_keras = {
        "checkpoint.dir": plan.checkpoint_dir,
        "runtime.precision": plan.precision,
        "--trace": plan.trace_dir,
        f"the {plan.strategy} strategy": plan.strategy != "none",
    }
    for_tensorflow = for_keras | {"memory.limit": plan.limits_mib, "runtime.cpu_devices": plan.cpu_devices > 1}
    tensorflow = versions.get("tensorflow") or versions.get("tensorflow-cpu")
    if not _supported("tensorflow", tensorflow, for_tensorflow):
        if plan.uuids:
            state.notice(f"warning: with TensorFlow {tensorflow}, tflaunch cannot confirm that the GPUs are used")
        return
    keras = _supported("keras", versions.get("keras") or _keras_elsewhere(), for_keras)
    _installed = True
    devices.install()
    strategies.install()
    cluster.install()
    trace.install()
    if plan.shared_seed is not None:
        seeds.install_for_datasets()
    if keras:
        from tflaunch.inside.fit import hook

        settings.install_precision()
        hook.install()
        if plan.peers:
            saving.install()


def _supported(name: str, version: str | None, needs: Mapping[str, object]) -> bool:
    if private.is_supported(name, version):
        return True
    if needed := [feature for feature, used in needs.items() if used]:
        supported = private.SUPPORTED[name]
        raise SpecError(
            f"{' and '.join(needed)} cannot work with {name} {version or 'of unknown version'}: "
            f"this tflaunch knows the inner workings of {name} {supported} only",
            f"install '{name}=={supported}.*', or keep the spec to `gpus` and growth with `strategy: none`",
        )
    return False


def _keras_elsewhere() -> str | None:
    spec = importlib.util.find_spec("keras")
    if not spec or not spec.origin:
        return None
    return cuda.installed_versions(os.path.dirname(os.path.dirname(spec.origin))).get("keras")
