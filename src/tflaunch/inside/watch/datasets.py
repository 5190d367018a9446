"""Which files a tf.data pipeline reads. TensorFlow opens them itself, so their names are taken from the pipeline."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tflaunch.inside.compat import datasets as compat
from tflaunch.inside.compat.datasets import Dataset
from tflaunch.inside.compat.definitions import Definition, input_nodes

IN_MEMORY_SOURCES = ("Tensor", "TensorSlice", "SparseTensorSlice", "Range", "Random", "Variant")
# The first argument of an operation that reads files.
FILE_ARGUMENTS = ("filename", "filenames", "path", "pattern", "patterns", "chunk_file")
# These pass their input's values on as they are.
PASSING_OPS = ("Identity", "Reshape", "Squeeze", "ExpandDims", "StridedSlice", "Pack", "Unpack", "TensorSliceDataset")
_KEPT_AS = "_tflaunch_reading"


class Reading(NamedTuple):
    # The files and folders that this stage may read.
    paths: Sequence[str] = ()
    # False if it reads others too, or remote ones.
    is_complete: bool = True
    # Whether it yields text that it or an earlier stage has read or put together.
    yields_new_text: bool = False


def of_new_stage(stage: Dataset) -> Reading | None:
    """None for one inside a function, which is part of the stage that calls that."""
    return reading_of(stage) if tf.executing_eagerly() else None


def reading_of(stage: Dataset) -> Reading:
    kept = stage.__dict__
    if _KEPT_AS not in kept:
        try:
            kept[_KEPT_AS] = _look_into(stage)
        except Exception:  # Such as a function that is too large to be written out.
            kept[_KEPT_AS] = Reading(is_complete=False, yields_new_text=True)
    reading: Reading = kept[_KEPT_AS]
    return reading


def _look_into(stage: Dataset) -> Reading:
    if (inner := compat.implementation_of(stage)) is not None:
        return reading_of(inner)
    before = [reading_of(each) for each in compat.inputs_of(stage)]
    has_new_text = any(each.yields_new_text for each in before)
    is_source = not before and compat.name_of(stage).replace("Dataset", "") not in IN_MEMORY_SOURCES
    definitions = [Definition(function.graph) for function in compat.functions_of(stage)]
    readers = [each for each in definitions if _reads_files(each.nodes, each)]
    makes_text = any(not _are_given(each.text_outputs, each.nodes) for each in definitions)
    yields_new_text = is_source or has_new_text or makes_text
    if not (is_source or readers):
        return Reading(yields_new_text=yields_new_text)
    texts = set(_texts_up_to(stage))
    paths = [path for path in map(os.path.abspath, sorted(texts)) if _is_input(path)]
    is_given = not has_new_text and all(_reads_only_given_files(each.nodes, each) for each in readers)
    return Reading(paths, is_given and bool(paths) and not any("://" in text for text in texts), yields_new_text)


def _is_input(path: str) -> bool:
    """A separator such as "/" or "." is the name of a folder too."""
    return os.path.isfile(path) or (os.path.isdir(path) and not f"{os.getcwd()}/".startswith(os.path.join(path, "")))


def _texts_up_to(last: Dataset) -> Iterator[str]:
    for stage in compat.all_stages(last):
        held = compat.held_by(stage)
        for function in compat.functions_of(stage):
            held += [*function.captured_inputs, *Definition(function.graph).texts()]
        for value in held:
            value = value.numpy() if isinstance(value, tf.Tensor) and value.dtype == tf.string else value
            for item in value.flat if isinstance(value, np.ndarray) and value.dtype.hasobject else [value]:
                if isinstance(item, (str, bytes, os.PathLike)) and "\0" not in (text := os.fsdecode(item)):
                    yield text


@functools.lru_cache(maxsize=None)
def _is_reader(op: str) -> bool:
    function = getattr(tf.raw_ops, op, None)
    first = next(iter(inspect.signature(function).parameters)) if function else None
    return first in FILE_ARGUMENTS and op != "WriteFile"


def _reads_files(nodes: Sequence[Any], definition: Definition) -> bool:
    called = (function.node_def for node in nodes for function in definition.called_by(node))
    return any(_is_reader(node.op) for node in nodes) or any(_reads_files(each, definition) for each in called)


def _reads_only_given_files(nodes: Sequence[Any], definition: Definition) -> bool:
    """Whether each file's name comes from the function's arguments as it is, as opposed to being put together here."""
    for node in nodes:
        if _is_reader(node.op) and not _are_given(node.input[:1], nodes):
            return False
        for body in (function.node_def for function in definition.called_by(node)):
            if _reads_files(body, definition) and not (
                _are_given(input_nodes(node), nodes) and _reads_only_given_files(body, definition)
            ):
                return False
    return True


def _are_given(tensors: Sequence[str], nodes: Sequence[Any]) -> bool:
    """Whether these hold no text but that of the function's arguments and constants."""
    by_name = {node.name: node for node in nodes}
    names = [tensor.partition(":")[0] for tensor in tensors]
    while names:
        node = by_name.pop(names.pop(), None)
        if node is None or node.op in ("Placeholder", "Const"):
            continue
        if node.op not in PASSING_OPS:
            return False
        names += input_nodes(node)
    return True
