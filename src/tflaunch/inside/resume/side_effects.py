"""What a loop's steps or a fit's callbacks change in the script's own values. It is found by comparing them."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tflaunch.inside import snapshot
from tflaunch.inside.compat import checkpoints as compat
from tflaunch.inside.job import Job
from tflaunch.inside.resume import clocks, graphs, places, stopping
from tflaunch.inside.resume.digest import GENERATORS
from tflaunch.inside.resume.identity import checksum
from tflaunch.inside.resume.places import MISSING, Holder
from tflaunch.inside.resume.reach import Place, Reach, names_changed_by

# A finished checkpoint that lacks something differs in this from every run, and so is not skipped.
UNSAVED = "state that could not be saved"


class Changes:
    """Those since this was made. What a signal handler sets belongs to one process, and is left out."""

    def __init__(self, job: Job, reach: Reach) -> None:
        self._job = job
        self.reach = reach
        handlers = stopping.scripts_handlers(job)
        self._of_handlers = Reach(Holder({"handlers": handlers})).changed_by(handlers)
        self.first = reach.values()
        self.start = reach.fingerprints()
        self._checked_graphs: dict[object, bool] = {}

    def between(self, before: dict[Place, object], after: dict[Place, object]) -> list[Place]:
        changed = (place for place in {**before, **after} if before.get(place) != after.get(place))
        return [place for place in changed if place.name not in self._of_handlers]

    def since_start(self) -> list[Place]:
        return self.between(self.start, self.reach.fingerprints())

    def capture(self, changed: Iterable[Place]) -> tuple[list[dict[str, Any]], set[str]]:
        """An entry for each that can be saved, and the names of the others."""
        values, entries, unsaved = self.reach.values(), [], set()
        for place in changed:
            saved = places.saved_form(values.get(place, MISSING), self.first.get(place, MISSING))
            if saved is None or self.reach.holders[place.path].is_traced or not snapshot.is_plain(place.name):
                unsaved.add(self.reach.label_of(place))
            else:
                label, start = self.reach.label_of(place), self._start_of(place)
                entries.append({"place": tuple(place), "label": label, "start": start, "saved": saved})
        return entries, unsaved

    def restore(self, entries: list[dict[str, Any]]) -> None:
        for entry in entries:
            place = Place(*entry["place"])
            # Only the first worker's values are saved, and another may have its own, such as its rows.
            is_anothers = self._job.plan.rank and entry["start"] != self._start_of(place)
            if is_anothers or place.path not in self.reach.holders:
                self._job.notice(f"warning: `{entry['label']}` is not restored, as it started differently in the save")
            else:
                places.put_back(self.reach.holders[place.path], place.name, entry["saved"])

    def draws_without_variables(self) -> bool:
        for graph in (graph for each in self.reach.traced for graph in compat.graphs_traced_by(each)):
            if graph not in self._checked_graphs:
                self._checked_graphs[graph] = graphs.draws_without_variables(graph)
        return any(self._checked_graphs.values())

    def _start_of(self, place: Place) -> str:
        first = self.first.get(place)
        is_comparable = snapshot.is_plain(first) or isinstance(first, GENERATORS)
        return checksum(self.start.get(place)) if is_comparable and not clocks.is_reading(first) else ""


class CallbackEffects:
    """What callbacks change outside themselves and the model's variables.

    Variables are saved. So is what they change between epochs in input that is Python's, epoch by epoch, as that input
    is read again on a resume. Any other change may or may not have got into the traced step, and is only reported.
    """

    def __init__(self, job: Job, callbacks: list[object], inputs: list[object], saved_elsewhere: list[object]) -> None:
        self._job = job
        self._covered = covered = {id(each): each for each in saved_elsewhere}
        self._reach = reach = Reach(Holder({"callbacks": callbacks}))
        self._input = Reach(Holder({"input": inputs}))
        for path, holder in list(reach.holders.items()):
            if id(holder.thing) in covered:
                del reach.holders[path]
        self._changes = Changes(job, reach)
        self._latest = self._changes.start
        self._variables = {path: each for path, each in reach.variables.items() if id(each) not in covered}
        self._variables_at_start = {path: _checksum_of(each.numpy()) for path, each in self._variables.items()}
        self._in_events: set[Place] = set()
        self._at_other_times: set[Place] = set()
        self._unsaved: set[str] = set()
        self._by_event: dict[tuple[str, int], list[dict[str, Any]]] = {}

    @contextlib.contextmanager
    def noting(self, event: str, epoch: int = 0) -> Iterator[None]:
        """Around the delivery of an event that is not a batch's."""
        self._look()
        yield
        before, self._latest = self._latest, self._reach.fingerprints()
        changed = self._not_covered(self._changes.between(before, self._latest))
        entries, unsaved = self._changes.capture(filter(self._is_inputs, changed))
        if event != "train":  # That one is delivered again on a resume.
            self._in_events.update(changed)
            self._unsaved |= unsaved | {self._reach.label_of(each) for each in changed if not self._is_inputs(each)}
        # So that the file does not grow with the epochs, only the latest of a list or an array is kept.
        large = {each["place"] for each in entries if isinstance(each["saved"].get("value"), (list, dict, np.ndarray))}
        large = large if event != "train" else set()
        self._by_event = {
            key: kept for key, old in self._by_event.items() if (kept := [e for e in old if e["place"] not in large])
        }
        self._by_event[event, epoch] = entries

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        self._look()
        yield
        self._latest = self._reach.fingerprints()

    def capture(self, runs_python: bool) -> dict[str, Any]:
        """With `runs_python`, the input may have changed things too, and does so again as it is read again."""
        self._look()
        own = (usage for usage in self._reach.usages if usage not in self._input.usages)
        named = set().union(*map(names_changed_by, own))
        lost = (
            place
            for place in self._at_other_times
            if not runs_python or place in self._in_events or {place.name, self._reach.label_of(place)} & named
        )
        values = ((path, variable.numpy()) for path, variable in self._variables.items())
        return {
            "events": dict(self._by_event),
            "variables": {path: each for path, each in values if _checksum_of(each) != self._variables_at_start[path]},
            "unsaved": sorted({*self._unsaved, *map(self._reach.label_of, lost)}),
        }

    def adopt(self, saved: dict[str, Any]) -> None:
        self._by_event = dict(saved.get("events", {}))
        self._unsaved.update(saved.get("unsaved", ()))

    def redo(self, event: str, epoch: int = 0) -> None:
        if entries := self._by_event.get((event, epoch)):
            with self.ignoring():
                self._changes.restore(entries)

    def restore_variables(self, saved: dict[str, Any]) -> None:
        for path, value in saved.get("variables", {}).items():
            if path in self._variables and tuple(self._variables[path].shape) == np.shape(value):
                self._variables[path].assign(value)
            else:
                self._job.notice("warning: a variable that the callbacks changed is not restored, as they now lack it")

    def _look(self) -> None:
        before, self._latest = self._latest, self._reach.fingerprints()
        self._at_other_times.update(self._not_covered(self._changes.between(before, self._latest)))

    def _not_covered(self, changed: list[Place]) -> list[Place]:
        values = self._reach.values() if changed else {}
        is_lasting = (each for each in changed if not clocks.is_reading(values.get(each)))
        return [each for each in is_lasting if id(values.get(each, MISSING)) not in self._covered]

    def _is_inputs(self, place: Place) -> bool:
        thing = self._reach.holders[place.path].thing
        holders = (each for each in self._input.holders.values() if each.thing is thing)
        first = self._changes.first.get(place, MISSING)
        is_shared = isinstance(first, (list, np.ndarray)) and id(first) in self._input.seen
        return is_shared or any(each.names is None or place.name in each.names for each in holders)


def _checksum_of(value: Any) -> object:
    return zlib.crc32(array.tobytes()) if not (array := np.asarray(value)).dtype.hasobject else array.tolist()
