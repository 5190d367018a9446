"""One YAML file says which GPUs a TensorFlow job gets and how it uses them.

PYTEST_DONT_REWRITE: in a job, this package is imported before pytest, which would warn of that.
"""

# Every Python process of a job imports this module, so the rest is imported on use.
from __future__ import annotations

from tflaunch.protocol.errors import GpuUnavailable, SpecError, TflaunchError, TryLater
from tflaunch.protocol.version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from os import PathLike
    from typing import Any

    from tflaunch.plan.model import Plan


__all__ = ["GpuUnavailable", "SpecError", "TflaunchError", "TryLater", "configure", "is_chief", "steps", "strategy"]


def configure(spec: str | PathLike[str] | Mapping[str, Any] | None = None, *, profile: str | None = None) -> Plan:
    """Apply a spec (a path, a mapping, or by default `devices.yaml`) to this process, before TensorFlow uses a device.

    Raises a `TflaunchError`; never exits.
    """
    import os
    import sys

    # In an image, this package is a link into the launcher's environment, which has its dependencies.
    package = os.path.dirname(__file__)
    borrowed = [os.path.dirname(os.path.realpath(package))] if os.path.islink(package) else []
    sys.path += borrowed if sys.version_info >= (3, 10) else []
    try:
        from tflaunch.launch.configure import configure_process

        return configure_process(spec, profile)
    except ModuleNotFoundError as error:  # `run --python` and `run --image` bring only what runs inside a job.
        raise SpecError(
            f"configure() needs tflaunch installed in this Python, 3.10 or later ({error})",
            "install it there, or remove the call and give the spec to `tflaunch run`",
        ) from None
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in borrowed]


def strategy() -> Any:
    """The job's `tf.distribute` strategy; TensorFlow's default one where the job has none."""
    import tensorflow as tf

    from tflaunch.inside.replicas.strategy import planned
    from tflaunch.inside.start import JOB

    return planned(JOB) or tf.distribute.get_strategy()


def is_chief() -> bool:
    """Whether this worker is the one that should write shared files. True outside a cluster."""
    from tflaunch.inside.cluster.agreeing import is_chief
    from tflaunch.inside.start import JOB

    return is_chief(JOB)


def steps(*bounds: int, **state: object) -> Iterable[int]:
    """`range(*bounds)` for a training loop. With `checkpoint.dir`, the loop is saved, and resumed after a stop.

    Name what it trains, as in `tflaunch.steps(1000, model=model, optimizer=optimizer)`.
    """
    import sys

    from tflaunch.inside.start import JOB

    if JOB.armed_pid is None:
        return range(*bounds)
    from tflaunch.inside.watch.stalls import WatchedSteps

    if not JOB.plan.checkpoint_dir:
        return WatchedSteps(JOB, range(*bounds))
    from tflaunch.inside.resume.steps import Steps

    return WatchedSteps(JOB, Steps(JOB, range(*bounds), state, sys._getframe(1)))
