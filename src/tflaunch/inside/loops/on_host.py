"""Keeping whole arrays off the GPU: those that Keras makes its input from, and the predictions that it collects."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tflaunch.inside.compat.protocols import Nest
from tflaunch.inside.job import Job

HOST = "/device:CPU:0"


def run_there(job: Job, run: Callable[[object], Nest], given: object) -> Nest:
    with tf.device(HOST):
        return run(given)


def copied(outputs: Nest) -> Nest:
    with tf.device(HOST):
        return tf.nest.map_structure(lambda part: tf.identity(part) if isinstance(part, tf.Tensor) else part, outputs)
