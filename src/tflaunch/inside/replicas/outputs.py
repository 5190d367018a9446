"""Moving a model's output to another replica or out of a function, with the mask and logits that Keras hangs on it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Nest

ACTIVATIONS = {"Softmax": lambda z: tf.raw_ops.Softmax(logits=z), "Sigmoid": lambda z: tf.raw_ops.Sigmoid(x=z)}


class Output:
    """`parts` are its value, mask and logits, each None if absent."""

    def __init__(self, adapter: ModelAdapter, output: Any) -> None:
        self._adapter = adapter
        logits = adapter.logits_of(output)
        # Keras's cross-entropies also find the logits behind such an operation, and clip the outputs if they find none.
        is_activation = logits is None and isinstance(output, tf.Tensor) and output.op.type in ACTIVATIONS
        self._activation = ACTIVATIONS[output.op.type] if is_activation else None
        self.parts = [output.op.inputs[0] if is_activation else output, adapter.mask_of(output), logits]

    def made_of(self, parts: list[Nest]) -> Nest:
        value, mask, logits = parts
        output = self._activation(value) if self._activation else value
        self._adapter.annotate(output, mask, logits)
        return output
