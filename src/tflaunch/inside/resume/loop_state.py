"""The state of a hand-written loop: what it was given by name, and whatever else differs in the code that runs it."""

from __future__ import annotations

import collections
import functools
import io
import itertools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.compat.definitions import Definition
from tflaunch.inside.compat.keras3 import Keras3Model
from tflaunch.inside.compat.model import ModelAdapter
from tflaunch.inside.compat.protocols import Variable
from tflaunch.inside.job import Job
from tflaunch.inside.resume import loops, state
from tflaunch.inside.resume.counting import Counted, count_items, stop_counting
from tflaunch.inside.resume.key import Key
from tflaunch.inside.resume.recognition import VALUE
from tflaunch.inside.resume.values.changes import Changes, variables_in
from tflaunch.inside.resume.values.digest import GENERATORS, Digest, checksum, config_of
from tflaunch.inside.resume.values.passes import Passes
from tflaunch.inside.resume.values.reach import Holder, Place, Reach
from tflaunch.inside.runtime.seeds import SharedSeed

OTHER_ITEMS = (
    "warning: `{}` gave other items as it was read again, so the numbers may differ from an uninterrupted run's; "
    "give it a seeded random generator that the loop does not use"
)


class LoopState:
    def __init__(self, job: Job, numbers: range, named: dict[str, object], caller: types.FrameType) -> None:
        self._job = job
        self._count = len(numbers)
        self._reach = reach = Reach({"1": Holder(named), "0": Holder(caller)}, into_models=True)
        count_items(reach)
        self.changes, self.passes = Changes(job, reach), Passes(reach)
        self._iterators: dict[Place, Any] = {}
        for place, value in self.changes.first.items():
            if _is_input(value) and not any(value is each for each in self._iterators.values()):
                self._iterators[place] = value
        self._iterators_at_start = {place: self._state_of(each) for place, each in self._iterators.items()}
        # What the run that was stopped could not save.
        self._unsaved: set[str] = set()
        self._unserializable: set[int] = set()
        self._traces_after_first_step: list[int] | None = None
        self._draws_in = functools.lru_cache(maxsize=None)(lambda graph: Definition(graph).draws_without_variables())
        self._draws_at_start = loops.seeded_draws(job)
        self.key = key = Key(job)
        key.is_loop = key.rests_on_code = key.is_fed_by_python = True
        key.parts["range"], key.parts["names"] = checksum([numbers.start, numbers.step]), checksum(sorted(named))
        given = [each for path, variables in self._variables().items() if path.startswith("1/") for each in variables]
        key.parts["shapes"] = checksum(state.shapes_of(given))
        key.add_variables("weights", given)
        key.parts[f"{VALUE}0: optimizer"] = Digest(*map(config_of, self._optimizers())).fixed

    def close(self) -> None:
        stop_counting(self._reach)

    def note_first_step(self) -> None:
        if self._traces_after_first_step is None:
            self._traces_after_first_step = self._trace_counts()

    def capture(self, done: int) -> dict[str, Any]:
        owners, weights, changes = self._variables(), self._weights(), self.changes
        iterators = list(self._positions())
        positioned = {each["place"] for each in iterators}
        changed = [place for place in changes.since(changes.start) if place not in positioned]
        settings = [place for place in changed if changes.is_keras_setting(place)]
        in_first_step, later = self._read_by_traces(changed)
        self._unsaved.update(map(self._reach.label_of, [*settings, *later]))
        if loops.seeded_draws(self._job) > self._draws_at_start:
            self._unsaved.add(loops.SEEDED_DRAWS)
        variables = [variable for each in owners.values() for variable in each]
        graphs = (graph for each in self._reach.traced for graph in compat.graphs_traced_by(each))
        return {
            "epoch": done,
            "finished": done == self._count,
            "stopped": False,
            "owners": {path: len(each) for path, each in owners.items()},
            "shapes": state.shapes_of(variables),
            "variables": [variable.numpy() for variable in variables],
            "optimized": [compat.trained_by(optimizer, weights) for optimizer in self._optimizers()],
            "random": state.random_state(self._job, _keras_seeds()),
            "iterators": [{**each, "place": tuple(each["place"])} for each in iterators],
            "shuffles": self._job.state(SharedSeed).datasets,
            "passes": dict(self.passes.counts),
            "changes": changes.capture(place for place in changed if place not in settings),
            "unsaved": sorted(self._unsaved),
            "repeats_first_step": bool(in_first_step),
            "draws_unsaved": any(map(self._draws_in, graphs)) or self.passes.draw_in_maps(),
        }

    def build_optimizers(self, saved: dict[str, Any]) -> None:
        """They make their variables at the first step."""
        weights = self._weights()
        for optimizer, numbers in zip(self._optimizers(), saved["optimized"]):
            is_known = numbers and all(number is not None and number < len(weights) for number in numbers)
            if is_known and not self._has_unbuilt_model(saved) and not compat.trained_by(optimizer, weights):
                with compat.scope_of(weights[numbers[0]]):
                    optimizer.build([weights[number] for number in numbers])

    def difference(self, saved: dict[str, Any]) -> str | None:
        """Why the saved variables do not fit those that there are now."""
        present, at = self._variables(), 0
        for path, count in (saved["owners"] or self._owners_by_shape(saved["shapes"])).items():
            if state.shapes_of(present.get(path, [])) != saved["shapes"][at : at + count]:
                return f"`{path.split('/')[1]}` had other variables"
            at += count
        return "it cannot be told which of the script's variables it holds" if at < len(saved["shapes"]) else None

    def restore(self, saved: dict[str, Any], steps_run: int) -> None:
        self.passes.catch_up(saved["passes"])
        if not (saved["iterators"] or saved["passes"] or saved["finished"]) and self.passes.are_unseen():
            self._job.notice(
                "warning: a dataset that a tf.function goes through starts again from its first order; to keep its "
                "place, go through it in Python"
            )
        self._restore_iterators(saved, steps_run)
        present, owners = self._variables(), saved["owners"] or self._owners_by_shape(saved["shapes"])
        for variable, value in zip((each for path in owners for each in present[path]), saved["variables"]):
            variable.assign(value)
        self._job.state(SharedSeed).datasets = saved.get("shuffles", self._job.state(SharedSeed).datasets)
        self._unsaved.update(saved["unsaved"])
        if saved["draws_unsaved"] and saved["epoch"] < self._count:
            self._job.notice(loops.UNSAVED_DRAWS)
        generators = [place for place, value in self.changes.first.items() if isinstance(value, GENERATORS)]
        unnamed = (
            {"place": place, "label": place.name, "start": "", "value": value, "in_place": True}
            for place, value in zip(generators, saved.get("generators", ()))
        )
        self.changes.restore([*saved["changes"], *unnamed])
        # Workers may each have random numbers of their own, and only the chief's are saved.
        state.restore_random_state(self._job, _keras_seeds(), saved["random"], of_input_too=not self._job.plan.rank)

    def _restore_iterators(self, saved: dict[str, Any], steps_run: int) -> None:
        in_order = iter(self._iterators.values())
        states = {id(each): self._state_of(each) for each in self._iterators.values()}
        found = [
            (entry, self._iterators.get(Place(*entry["place"])) if entry["place"] else next(in_order, None))
            for entry in saved["iterators"]
        ]
        # One of a class of its own may take from a counted one, which may take from a generator that is not counted.
        found.sort(key=lambda pair: ("taken" not in pair[0]) if isinstance(pair[1], Counted) else -1)
        for entry, iterator in found:
            if iterator is None:
                self._job.notice("warning: an iterator of the loop's is not moved on, as the script no longer has it")
            elif entry["position"] is not None:
                compat.restore_iterator(iterator, entry["position"].tobytes())
            elif "left" in entry:
                _skip(iterator, operator.length_hint(iterator) - entry["left"])
            elif "taken" in entry:
                _skip(iterator, entry["taken"] - getattr(iterator, "taken", 0))
                if Digest(getattr(iterator, "last", None)).fixed != entry["last"] and not saved["finished"]:
                    self._job.notice(OTHER_ITEMS.format(self._reach.label_of(Place(*entry["place"]))))
            elif (count := saved["epoch"] - steps_run) > 0 and self._state_of(iterator) == states[id(iterator)]:
                kind = iterator.__class__.__name__
                self._job.notice(f"skipping {count} items of the loop's {kind}, one for each step")
                _skip(iterator.iterator if isinstance(iterator, Counted) else iterator, count)

    def _positions(self) -> Iterator[dict[str, Any]]:
        """Of the iterators that the loop has used. The position of any but a tf.data iterator is None."""
        for place, iterator in self._reach.values(self._iterators).items():
            is_kept = iterator is self._iterators[place]
            if not self._job.peers and id(iterator) not in self._unserializable:
                if (position := compat.serialize_iterator(iterator)) is not None:
                    yield {"place": place, "position": np.frombuffer(position, np.uint8)}
                    continue
                self._unserializable.add(id(iterator))
            if is_kept and isinstance(iterator, Counted) and iterator.is_used:
                yield {"place": place, "position": None, "taken": iterator.taken, "last": Digest(iterator.last).fixed}
            elif is_kept and hasattr(iterator, "__length_hint__"):
                yield {"place": place, "position": None, "left": operator.length_hint(iterator)}
            elif is_kept and ((now := self._state_of(iterator)) is None or now != self._iterators_at_start[place]):
                yield {"place": place, "position": None}

    def _state_of(self, iterator: Any) -> object:
        """None if it does not show whether it has moved."""
        if not isinstance(iterator, types.GeneratorType) or iterator.gi_yieldfrom:
            return None
        frame = iterator.gi_frame
        return (frame and (frame.f_lasti, [self._reach.state_of(each) for each in frame.f_locals.values()])) or ()

    def _read_by_traces(self, changed: list[Place]) -> tuple[list[Place], list[Place]]:
        """A trace keeps the values that it was made with: those of the first step, which can be had again, or later."""
        in_first_step, later = [], []
        counts = self._trace_counts()
        for traced, then, now in zip(self._reach.traced, self._traces_after_first_step or counts, counts):
            if now and changed:
                reach = Reach({"0": Holder({"traced": traced})}, into_models=True)
                read = [place for place in changed if self.changes.is_read_by(reach, place)]
                in_first_step += read
                later += read if now > then else []
        return in_first_step, later

    def _trace_counts(self) -> list[int]:
        return [len(list(compat.graphs_traced_by(each))) for each in self._reach.traced]

    def _owners_by_shape(self, shapes: list[str]) -> dict[str, int]:
        """For a checkpoint that has no names. Of several that the loop was not given, none is taken on a guess."""
        free, found, at = {path: state.shapes_of(each) for path, each in self._variables().items()}, {}, 0
        while fitting := [path for path, own in free.items() if shapes[at : at + len(own)] == own]:
            if fitting[1:] and not fitting[0].startswith("1/") and self._job.plan.on_change != "resume":
                break
            found[fitting[0]] = len(free.pop(fitting[0]))
            at += found[fitting[0]]
        return found

    def _has_unbuilt_model(self, saved: dict[str, Any]) -> bool:
        owners = (each for path, each in self._reach.owners.items() if path in saved["owners"])
        return not all(getattr(each, "built", True) for each in owners if hasattr(each, "layers"))

    def _optimizers(self) -> list[Any]:
        return [owner for owner in self._reach.owners.values() if hasattr(owner, "apply_gradients")]

    def _weights(self) -> list[Variable]:
        owners = (owner for owner in self._reach.owners.values() if not hasattr(owner, "apply_gradients"))
        return list({id(each): each for owner in owners for each in variables_in(owner)}.values())

    def _variables(self) -> dict[str, list[Variable]]:
        return state.by_first_owner(None, {path: variables_in(each) for path, each in self._reach.owners.items()})


def _skip(iterator: Iterator[object], count: int) -> None:
    collections.deque(itertools.islice(iterator, max(0, count)), 0)


def _is_input(value: object) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable() and not value.writable() and value is not sys.stdin
    return isinstance(value, Iterator) and not isinstance(value, itertools.count)


def _keras_seeds() -> ModelAdapter | None:
    """An adapter of no model, for Keras 3's global random state."""
    return Keras3Model(None) if hasattr(sys.modules.get("keras"), "random") else None  # type: ignore[arg-type]
