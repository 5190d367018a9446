"""The program of `doctor --deep`. It prints a JSON line as each computation starts, and one as it ends."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np

import tflaunch


def convolution(tf: Any, device: str) -> tuple[Any, Any]:
    # Small whole numbers, so that the answer is exact in TensorFloat-32 too.
    images = (np.arange(2 * 16 * 16 * 8, dtype=np.float32) % 7).reshape(2, 16, 16, 8)
    filters = (np.arange(3 * 3 * 8 * 8, dtype=np.float32) % 5 - 2).reshape(3, 3, 8, 8)
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), axis=(1, 2))
    with tf.device(device):
        return tf.nn.conv2d(images, filters, 1, "VALID"), np.einsum("nhwcij,ijco->nhwo", windows, filters)


def xla(tf: Any, device: str) -> tuple[Any, Any]:
    # sin and exp come from libdevice.
    values = np.linspace(-2, 2, 1024, dtype=np.float32)
    with tf.device(device):
        compiled = tf.function(lambda x: tf.sin(x) * tf.exp(x), jit_compile=True, autograph=False)
        return compiled(tf.identity(values)), np.sin(values) * np.exp(values)


def all_reduce(tf: Any, device: str) -> tuple[Any, Any]:
    strategy, values = tflaunch.strategy(), np.arange(2**18, dtype=np.float32) % 100
    count = strategy.num_replicas_in_sync

    def step() -> Any:
        context = tf.distribute.get_replica_context()
        return context.all_reduce("SUM", tf.cast(context.replica_id_in_sync_group + 1, tf.float32) * values)

    sums = strategy.experimental_local_results(tf.function(lambda: strategy.run(step), autograph=False)())
    replicas = len(device.split(", "))
    if count != replicas:
        raise RuntimeError(f"the strategy has {count} replicas")
    return [total.numpy() for total in sums], np.tile(values * sum(range(replicas + 1)), (replicas, 1))


def attempt(computation: Callable[[Any, str], tuple[Any, Any]], tf: Any, device: str) -> None:
    step = {"name": computation.__name__, "device": device}
    print(json.dumps(step), flush=True)
    try:
        found, expected = computation(tf, device)
        if tf.is_tensor(found) and not found.device.endswith(device[1:]):
            raise RuntimeError(f"it was moved to {found.device}")
        worst = np.abs(np.asarray(found) - expected).max()
        outcome = {"outcome": "right"} if worst < 1e-3 else {"outcome": "wrong", "detail": f"{worst:g}"}
    except Exception as error:
        outcome = {"outcome": "failed", "detail": f"{type(error).__name__}: {error}"}
    print(json.dumps({**step, **outcome}), flush=True)


def main() -> None:
    import tensorflow as tf

    found = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    devices = [device.name.replace("device:", "") for device in found]
    for device in devices:
        attempt(convolution, tf, device)
        attempt(xla, tf, device)
    if len(devices) > 1:
        attempt(all_reduce, tf, ", ".join(devices))


if __name__ == "__main__":
    main()
