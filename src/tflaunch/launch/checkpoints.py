"""The checkpoint folder over the life of a job. The files in it are written inside, by `fit`."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from tflaunch.protocol.errors import SpecError, TryLater
from tflaunch.protocol.files import lock
from tflaunch.protocol.handoff import Handoff
from tflaunch.protocol.ledger import CHECKPOINTS, DONE_SUFFIX, STOP_MARK
from tflaunch.protocol.messages import say
from tflaunch.spec.model import Spec

# A job that was just killed takes a moment to let go.
LOCK_PATIENCE_S = 3.0


def with_saving(handoff: Handoff, spec: Spec, folder: str | None, ledger: str) -> Handoff:
    handoff = handoff._replace(checkpoint_dir=folder, fit_ledger=ledger, grace_s=spec.deploy.grace)
    if every := spec.checkpoint.every:
        return handoff._replace(
            save_every_steps=every.steps or None, save_every_s=None if every.steps else every.seconds
        )
    return handoff


class CheckpointFolder:
    """Each run has a ledger here: a hidden folder in which its fits claim the names of their checkpoints."""

    def __init__(self, path: str, where: str) -> None:
        self.path = Path(path)
        self.where = where

    def open(self, run: int) -> int:
        """Take the folder for this job until it exits, as only the chief does. Returns the seed of its first run."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # Some network file systems cannot lock a folder, yet work.
                if not lock(os.open(self.path, os.O_RDONLY), patience_s=LOCK_PATIENCE_S):
                    raise TryLater(
                        f"{self.where}: another job is using {self.path}", "give each job its own checkpoint.dir"
                    )
            for ledger in self.path.glob(".run-*"):
                shutil.rmtree(ledger, ignore_errors=True)
            for partial in self.path.glob(".fit-*.partial"):
                partial.unlink()
            (self.path / f".run-{run}").mkdir()
            # The seed is in the file's name, so that writing it is atomic.
            earlier = [int(path.suffix[1:]) for path in self.path.glob("seed.*") if path.suffix[1:].isdecimal()]
            seed = min(earlier, default=run)
            (self.path / f"seed.{seed}").touch()
        except OSError as error:
            raise SpecError(f"{self.where}: cannot write to {self.path}: {error.strerror}") from None
        self._seed = seed
        return seed

    def ledger(self, run: int) -> str:
        ledger = self.path / f".run-{run}"
        if not ledger.is_dir():
            raise SpecError(
                f"{self.where}: {self.path} is not the folder that the chief writes to",
                "put it on storage that all of the workers share",
            )
        return str(ledger)

    def mark_stopping(self, run: int) -> None:
        with contextlib.suppress(OSError):
            (self.path / f".run-{run}" / STOP_MARK).touch()

    def trainers(self, run: int) -> set[int]:
        """The processes that are in a fit, and so may be saving."""
        claims = []
        for claim in (self.path / f".run-{run}").glob(CHECKPOINTS):
            with contextlib.suppress(OSError):
                claims.append(claim.read_text())
        return {int(pid) for pid in claims if pid.isdecimal()}

    def clear(self, run: int) -> None:
        """Remove the checkpoints that this run has finished with. An unfinished fit needs the earlier ones too."""
        with contextlib.suppress(OSError):
            ledger = self.path / f".run-{run}"
            done = {mark.stem for mark in ledger.glob(CHECKPOINTS + DONE_SUFFIX)}
            unfinished = sorted({claim.name for claim in ledger.glob(CHECKPOINTS)} - done)
            for name in () if unfinished else done:
                (self.path / name).unlink(missing_ok=True)
            shutil.rmtree(ledger)
            if not any(self.path.glob(CHECKPOINTS)):
                (self.path / f"seed.{self._seed}").unlink()
            elif unfinished:
                say(
                    f"warning: the checkpoints in {self.path} are kept, because {len(unfinished)} fit(s) did not finish"
                )
