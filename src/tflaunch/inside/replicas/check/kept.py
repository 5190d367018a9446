"""What checks have found, kept for a step that traces the same: within the job, and in `runtime.cache`."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tflaunch.inside.job import Job
from tflaunch.protocol.files import atomic_write
from tflaunch.protocol.version import __version__


class _InThisJob:
    def __init__(self) -> None:
        self.by_key: dict[str, Any] = {}


def find(job: Job, key: str) -> Any:
    if (found := job.state(_InThisJob).by_key.get(key)) or not job.plan.cache_dir:
        return found
    with contextlib.suppress(OSError, ValueError):
        return json.loads(Path(job.plan.cache_dir, "checks", key).read_text())
    return None


def keep(job: Job, key: str, found: object) -> None:
    job.state(_InThisJob).by_key[key] = found
    if job.plan.cache_dir:
        with contextlib.suppress(OSError):
            Path(job.plan.cache_dir, "checks").mkdir(parents=True, exist_ok=True)
            with atomic_write(Path(job.plan.cache_dir, "checks", key)) as file:
                file.write(json.dumps(found).encode())


def digest(concrete: Any, *more: object) -> str:
    """Of what a trace computes. Names and the variables' values do not count; shapes and constants do."""
    main = concrete.function_def
    has_calls = any(value.func.name or value.list.func for node in main.node_def for value in node.attr.values())
    library = concrete.graph.as_graph_def().library.function if has_calls else ()
    constants = [each for each in concrete.graph.external_captures if each.dtype not in (tf.resource, tf.variant)]
    shapes = [str(each.shape) for operation in concrete.graph.get_operations() for each in operation.outputs]
    computation = _of_function(main, {each.signature.name: each for each in library})
    whole = hashlib.sha256(repr([computation, shapes, __version__, tf.__version__, *more]).encode())
    for each in constants:
        whole.update(tf.io.serialize_tensor(each).numpy())
    return whole.hexdigest()


def _of_function(function: Any, library: Mapping[str, Any]) -> str:
    names = [*(each.name for each in function.signature.input_arg), *(each.name for each in function.node_def)]
    places = {name: place for place, name in enumerate(names)}
    whole = hashlib.sha256(repr([each.type for each in function.signature.input_arg]).encode())

    def nameless(reference: str) -> str:
        name, _, output = reference.partition(":")
        return f"{places[name]}:{output}"

    for node in function.node_def:
        inputs = [nameless(each) for each in node.input if not each.startswith("^")]
        whole.update(f"{node.op} {node.device} {inputs}".encode())
        for key in sorted(node.attr):
            value = node.attr[key]
            if called := [each.name for each in (value.func, *value.list.func) if each.name in library]:
                whole.update(repr([_of_function(library[name], library) for name in called]).encode())
            elif not key.startswith("_") and key not in ("shared_name", "debug_name"):
                whole.update(key.encode() + value.SerializeToString())
    whole.update(repr([nameless(function.ret[each.name]) for each in function.signature.output_arg]).encode())
    return whole.hexdigest()
