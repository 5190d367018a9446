"""The names of Keras 2 that tflaunch relies on. `package` is keras up to TensorFlow 2.15, and tf_keras after it."""

from __future__ import annotations

from tflaunch.inside.compat.target import Target


def fit(package: str) -> Target:
    return Target(f"{package}:Model.fit", parameters="self")


def _policy(package: str, name: str, parameters: str | None = None) -> Target:
    # Keras 2.13 moved its modules under src.
    return Target(*(f"{package}{src}.mixed_precision.policy:{name}" for src in (".src", "")), parameters=parameters)


def policy_targets(package: str) -> tuple[Target, Target, Target]:
    """The function that gives the global dtype policy, the one that sets it, and where it is kept."""
    getter, setter = _policy(package, "global_policy", ""), _policy(package, "set_global_policy", "policy")
    return getter, setter, _policy(package, "_global_policy")
