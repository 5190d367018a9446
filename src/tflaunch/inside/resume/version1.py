"""Checkpoints of format version 1, which know a fit only by its line, a sample of its arrays and its learning rate."""

from __future__ import annotations

import linecache
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Variable
from tflaunch.inside.notices import script_place
from tflaunch.inside.resume import format as checkpoint
from tflaunch.inside.resume import state
from tflaunch.inside.resume.matching import Claim

SAMPLED_ROWS = 16
# Another processor, or a GPU's order of summing, changes the last digits.
SAME_WEIGHTS = 1e-3


class _Loops:
    def __init__(self) -> None:
        # The lines of the loops whose fits did not end as their checkpoints had: this run is at another turn.
        self.astray: set[int] = set()


class ReleasedRule:
    """Make this before Keras builds the model, as that release did."""

    def __init__(self, claim: Claim, adapter: ModelAdapter, arguments: dict[str, Any]) -> None:
        self.claim = claim
        self.adapter = adapter
        self.reason: str | None = None
        self._trained_again: str | None = None
        self._initial_epoch = arguments["initial_epoch"]
        file, _, line = script_place().rpartition(":")
        parts = tf.nest.flatten([arguments["x"], arguments["y"]])
        self.fit: dict[str, Any] = {
            "line": (number := int(line) if line.isdecimal() else 0),
            "source": linecache.getline(file, number).strip(),
            "input": [_fingerprint(part) for part in parts if _is_array(part)],
            "rates": [
                f"{float(np.asarray(tf.convert_to_tensor(each.learning_rate))):.4g}"
                for each in adapter.inner_optimizers()
            ],
            "sizes": [list(weight.shape) for weight in adapter.model.weights],
        }

    def take_match(self, is_built: bool) -> bool:
        claim, stored = self.claim, self.claim.unclaimed(1)
        same = [name for name, header in stored.items() if not self._differences(header["fit"])]
        name = next((name for name in same if stored[name]["fit"]["sizes"] == self.fit["sizes"]), None)
        name = name or next(iter(same or [name for name in stored if not stored[name]["finished"]] or stored), None)
        if name is None:
            return False
        header, path = stored[name], claim.folder / name
        from_this_line = [
            each for each in claim.stored().values() if each["version"] == 1 and self._same_call(each["fit"])
        ]
        in_a_loop, differences = len(from_this_line) > 1, self._differences(header["fit"])
        if differences == ["its input"] and not header["finished"] and name == next(iter(stored)):
            claim.job.notice(
                f"warning: the input differs from that of {path}; rows that are now held out may already have been "
                "trained on"
            )
        elif differences:
            return self._keep(path, f"it differs in {', '.join(differences)}")
        if is_built and (other := checkpoint.first_difference(header["model"], describe(self.adapter))):
            return self._keep(path, other)
        if header["epoch"] > claim.epochs:
            return self._keep(path, f"it has {header['epoch']} epochs, and this fit asks for {claim.epochs}")
        if min(header["steps"], default=None) != self._initial_epoch:
            return self._keep(path, "it differs in its initial_epoch")
        if in_a_loop and (header["finished"] or self.fit["line"] in claim.job.state(_Loops).astray):
            claim.set_aside(name)
            self._trained_again = name if header["finished"] else None
            return self._keep(path, "its format (version 1) does not record which iteration of this loop it is from")
        if not claim.take(name):
            return self.take_match(is_built)
        claim.job.notice(
            f"warning: {path} has format version 1, so only this fit's line, model, learning rate and a sample of "
            "its arrays are compared. If anything else has changed, delete it"
        )
        return True

    def check_turn(self) -> None:
        """After training a loop's finished fit again: other weights show that the script has skipped or changed it."""
        job = self.claim.job
        if self._trained_again and (saved := checkpoint.load(job, self.claim.folder / self._trained_again)):
            pairs = zip(variables_of(self.adapter)[: len(self.adapter.model.weights)], saved["variables"])
            floats = ((np.asarray(new.numpy()), old) for new, old in pairs if tf.as_dtype(new.dtype).is_floating)
            if not all(
                new.shape == old.shape and np.allclose(new, old, SAME_WEIGHTS, SAME_WEIGHTS) for new, old in floats
            ):
                job.state(_Loops).astray.add(self.fit["line"])

    def _keep(self, path: object, why: str) -> bool:
        self.reason = f"{path} is kept: {why}"
        return False

    def _same_call(self, saved: dict[str, Any]) -> bool:
        # Either may change alone: the line's number with an edit above it, and its text with more epochs.
        return bool(saved["line"] == self.fit["line"] or saved["source"] == self.fit["source"])

    def _differences(self, saved: dict[str, Any]) -> list[str]:
        same = {
            "the line that calls it": self._same_call(saved),
            "its input": saved["input"] == self.fit["input"],
            "its learning rate": saved["rates"] == self.fit["rates"],
        }
        return [aspect for aspect, equal in same.items() if not equal]


def variables_of(adapter: ModelAdapter) -> list[Variable]:
    return [*adapter.training_variables(), *adapter.held_by_layers(tf.Variable)]


def describe(adapter: ModelAdapter) -> dict[str, list[str]]:
    layers = [
        " ".join(filter(None, [type(layer).__name__, getattr(getattr(layer, "activation", None), "__name__", "")]))
        for layer in adapter.layers()
    ]
    optimizers = [type(each).__name__ for each in adapter.inner_optimizers()]
    return {"layers": layers, "optimizers": optimizers, "variables": state.shapes_of(variables_of(adapter))}


def _is_array(part: object) -> bool:
    return isinstance(part, tf.Tensor) or (hasattr(part, "__array__") and len(getattr(part, "shape", ())) > 0)


def _fingerprint(array: Any) -> list[int]:
    sample = np.asarray(array[:: max(1, len(array) // SAMPLED_ROWS)])
    data = (
        np.clip(sample, -6e4, 6e4).astype("float16").tobytes()
        if sample.dtype.kind == "f"
        else repr(sample.tolist()).encode()
    )
    return [len(array), zlib.crc32(data)]
