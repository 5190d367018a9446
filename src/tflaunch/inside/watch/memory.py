"""What TensorFlow's allocator holds on each GPU. Asking never starts TensorFlow's runtime."""

from __future__ import annotations

import sys
from typing import NamedTuple

from tflaunch.inside.compat import tensorflow as compat

MIB = 1 << 20


class Held(NamedTuple):
    """In bytes."""

    now: int
    peak: int


def held() -> dict[str, Held]:
    """By logical GPU."""
    stats = {name: sys.modules["tensorflow"].config.experimental.get_memory_info(name) for name in _open_gpus()}
    return {name: Held(each["current"], each["peak"]) for name, each in stats.items()}


def forget_peaks() -> None:
    for name in _open_gpus():
        sys.modules["tensorflow"].config.experimental.reset_memory_stats(name)


def is_out_of_memory(error: BaseException) -> bool:
    if not (tf := sys.modules.get("tensorflow")):
        return False
    # A copy to the GPU that finds no room has an error of its own.
    is_copy = isinstance(error, tf.errors.InternalError) and "Dst tensor is not initialized" in error.message
    return is_copy or isinstance(error, tf.errors.ResourceExhaustedError)


def _open_gpus() -> list[str]:
    if "tensorflow" not in sys.modules or not compat.has_started(compat.current_context()):
        return []
    return [device.name for device in sys.modules["tensorflow"].config.list_logical_devices("GPU")]
