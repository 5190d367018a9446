"""What filled a GPU's memory, and the changes that would help."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tflaunch.inside.compat.trainer import is_validation
from tflaunch.inside.devices.launcher import ask_launcher
from tflaunch.inside.job import Job
from tflaunch.inside.microbatches import Microbatches
from tflaunch.inside.notices import script_place
from tflaunch.inside.watch import memory
from tflaunch.inside.watch.memory import MIB

# TensorFlow has the same error for a full disk, and for the host's memory.
ON_A_GPU = re.compile(r"(?i)by allocator gpu|Dst tensor is not init|out.of.memory|failed to allocate memory")
ASKED_FOR = re.compile(r"tensor with shape ?(\[[\d,]*\])|trying to allocate (\d+) bytes")
# Below this, the others' memory is the driver's own.
NOTABLE_MIB = 256
KEPT_AS = "_tflaunch_call"


class Call(NamedTuple):
    """The `fit`, `evaluate` or `predict` that ran out."""

    method: str
    place: str
    weights_mib: int = 0
    optimizer_mib: int = 0
    batch_size: int | None = None
    is_float32: bool = False
    why_whole: str | None = None
    is_validation: bool = False

    @property
    def label(self) -> str:
        return "the validation of `fit`" if self.is_validation else f"`{self.method}`"


class Facts(NamedTuple):
    """Of the fullest GPU. None is not known, or no limit."""

    peak_mib: int
    limit_mib: int | None
    total_mib: int | None
    others_mib: int | None
    asked_for: str | None
    call: Call | None
    has_auto_pieces: bool = False


def has_filled_a_gpu(error: BaseException) -> bool:
    return bool(memory.is_out_of_memory(error) and ON_A_GPU.search(str(error)) and memory.held())


def note_call(method: str, job: Job, loop: Callable[[Any], object], model: Any) -> object:
    try:
        return loop(model)
    except Exception as error:
        with contextlib.suppress(Exception):  # The script's error matters more than its explanation.
            if has_filled_a_gpu(error):  # The innermost call comes first, as a fit's validation does.
                vars(error).setdefault(KEPT_AS, _call_of(job, method, model, loop))
        raise


def _call_of(job: Job, method: str, model: Any, loop: Callable[[Any], object]) -> Call:
    place, microbatches = script_place(), job.state(Microbatches)
    state = getattr(getattr(model, "optimizer", None), "variables", ())
    return Call(
        method,
        place,
        _mib_of(model.weights if model.built else ()),
        _mib_of(state() if callable(state) else state),
        getattr(loop, "keywords", {}).get("batch_size"),
        model.compute_dtype == "float32",
        microbatches.refusals.get(place),
        is_validation(loop),
    )


def _mib_of(variables: Iterable[Any]) -> int:
    as_dtype = sys.modules["tensorflow"].as_dtype
    return round(sum(math.prod(each.shape) * as_dtype(each.dtype).size for each in variables) / MIB)


def facts_of(job: Job, error: BaseException) -> Facts:
    peaks, plan = [each.peak for each in memory.held().values()], job.plan
    gpus = job.tensorflow_gpus or plan.uuids
    uuid = gpus[min(peaks.index(max(peaks)) // plan.split, len(gpus) - 1)]
    asked = ASKED_FOR.search(str(error))
    return Facts(
        round(max(peaks) / MIB),
        plan.limits_mib.get(uuid),
        plan.totals_mib.get(uuid),
        _others_mib(job, uuid),
        asked and (f"a tensor of shape {asked[1]}" if asked[1] else f"{round(int(asked[2]) / MIB)} MiB more"),
        vars(error).get(KEPT_AS),
        not plan.pieces,
    )


def _others_mib(job: Job, uuid: str) -> int | None:
    """Known only where the driver lists this process, which in most containers it does not."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, subprocess.SubprocessError):
        gpus = json.loads(ask_launcher(job, "tflaunch", "devices", "--json"))["gpus"]
        gpu = {each["uuid"]: each for whole in gpus for each in (whole, *whole["slices"])}[uuid]
        sizes = {each["pid"]: each["memory_mib"] for each in gpu["processes"]}
        del sizes[os.getpid()]
        return int(sum(sizes.values()))
    return None


def explanation(facts: Facts) -> str:
    call, size = facts.call, f"{facts.total_mib} MiB" if facts.total_mib else "unknown size"
    room = f"under a limit of {facts.limit_mib} MiB, on" if facts.limit_mib else "on"
    where = f"{call.place}: {call.label}" if call else "the job"
    lines = [f"{where} ran out of GPU memory, {room} a GPU of {size}"]
    held = f"TensorFlow held up to {facts.peak_mib} MiB" + (
        f", and needed {facts.asked_for}" if facts.asked_for else ""
    )
    lines.append(held)
    if call and (rest := facts.peak_mib - call.weights_mib - call.optimizer_mib) >= 0:
        lines.append(
            f"weights: {call.weights_mib} MiB; optimizer state: {call.optimizer_mib} MiB; "
            f"the step and all else: {rest} MiB"
        )
    if facts.others_mib is not None:
        lines.append(f"other processes hold {facts.others_mib} MiB of that GPU")
    if call and call.why_whole:
        lines.append(f"memory.microbatch was not applied: {call.why_whole}")
    fixes = list(changes(facts))
    width = max(len(line) for line, _ in fixes)
    lines += ["what would help, best first:", *(f"  {line:{width}}  # {why}" for line, why in fixes)]
    return "\n  ".join(lines)


def changes(facts: Facts) -> Iterator[tuple[str, str]]:
    """Lines of the spec or the script. Those that keep the numbers come first, unless they cannot be enough."""
    call, others = facts.call, facts.others_mib or 0
    left = facts.total_mib and facts.total_mib - others
    is_at_limit = bool(facts.limit_mib and (not left or facts.limit_mib < left - NOTABLE_MIB))
    is_crowded = others > NOTABLE_MIB and not is_at_limit
    # Gradients are as large as the weights.
    is_too_large = bool(call and 2 * call.weights_mib + call.optimizer_mib > (facts.limit_mib or left or math.inf))
    trains = bool(call and call.method == "fit")
    if is_crowded and others > facts.peak_mib:
        yield "gpus: {idle: true, wait: 1h}", "waits for a GPU that no other program uses"
    if call and trains and not (facts.has_auto_pieces or is_too_large or call.why_whole):
        yield "memory: {microbatch: auto}", "runs each batch in pieces, where that keeps the numbers"
    if is_at_limit and facts.limit_mib:
        doubled = min(2 * facts.limit_mib, left or 2 * facts.limit_mib)
        yield f"memory: {{limit: {doubled}MiB}}", "an estimate; without a limit, the job may take all that is free"
    if is_crowded and others <= facts.peak_mib:
        yield "gpus: {idle: true, wait: 1h}", "waits for a GPU that no other program uses"
    is_one_row = bool(call and (call.batch_size == 1 or (trains and facts.has_auto_pieces and not call.why_whole)))
    if not (is_too_large or is_one_row):
        argument = "validation_batch_size" if call and call.is_validation else "batch_size"
        smaller = f"{argument}={call.batch_size // 2}" if call and call.batch_size else "a smaller batch size"
        yield smaller, "in the script" + ("; this changes the numbers" if trains or not call else "")
    if call and call.is_float32 and not is_too_large:
        yield "runtime: {precision: mixed_float16}", "about halves the step's memory (an estimate); numbers change"
    if call and trains and call.optimizer_mib > facts.peak_mib / 4:
        yield 'optimizer="adafactor"', "in `compile`: keeps far less state; numbers change"
    if not is_at_limit:
        larger = f"{facts.total_mib // 1024 + 4}GiB" if facts.total_mib else "SIZE"
        yield f"gpus: {{min_memory: {larger}}}", "asks for a larger GPU"
