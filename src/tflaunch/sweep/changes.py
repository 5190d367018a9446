"""What has changed since each trial ran, by the fingerprints in their folders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from tflaunch.reuse import fingerprint
from tflaunch.reuse.fingerprint import Change, Entry, Header, Log, Present

FINGERPRINT = "fingerprint"


class Trials:
    """A file that any of the trials wrote is no input. `environs` gives each trial's variables."""

    def __init__(
        self,
        header: Header,
        search: Sequence[str],
        entries: Mapping[int, list[Entry]],
        environs: Mapping[int, Mapping[str, str]],
    ) -> None:
        self._header, self._environs = header, environs
        self._environ: Mapping[str, str] = {}
        self.present = Present(header, search, self._variable)
        self.present.note([entry for each in entries.values() for entry in each if entry[0] == fingerprint.WROTE])
        self._entries = entries

    def changes(self, trial: int) -> list[Change]:
        return self.present.changes(self._inputs_of(trial))

    def is_opaque(self, trial: int) -> bool:
        return not self._header.is_restart and any(kind == fingerprint.OPAQUE for kind, _, _ in self._entries[trial])

    def rewrite_fingerprint(self, trial: int, folder: Path) -> None:
        """From now on, compare with the job as it is."""
        written = [entry for entry in self._entries[trial] if entry[0] == fingerprint.WROTE]
        Log.create(folder / FINGERPRINT, self._header, [*self.present.carried(self._inputs_of(trial)), *written])

    def _inputs_of(self, trial: int) -> list[Entry]:
        self._environ = self._environs[trial]
        files = (fingerprint.DATA, fingerprint.CODE, fingerprint.WROTE)
        return [each for each in self._entries[trial] if each[0] not in files or each[1] not in self.present.written]

    def _variable(self, entry: Entry) -> object:
        """A script around the trial's Python may set a variable, so only what the sweep passes on can be compared."""
        kind, name, then = entry
        return (
            fingerprint.variable_state(self._header, self._environ.get(name)) if kind == fingerprint.INHERITED else then
        )


def note_variables(folder: Path, environ: Mapping[str, str]) -> None:
    """As a trial ends: the values that it was started with, of the variables that its code has read."""
    if log := Log.open(folder / FINGERPRINT):
        log.add(*fingerprint.inherited(log.header, log.named(fingerprint.VARIABLE), environ))
