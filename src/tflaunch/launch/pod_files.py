"""What a Job writes beside the image's code would be deleted with its pod, so it is copied to the outputs' claim."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from tflaunch.protocol.errors import TflaunchError
from tflaunch.protocol.messages import listed, say

OUTPUTS = "outputs"


class PodFiles:
    """Made before the job starts in `folder`."""

    def __init__(self, folder: Path, mounts: Collection[Path]) -> None:
        self._folder, self._mounts = folder, mounts
        is_on_a_volume = any(mount != Path("/") and folder.is_relative_to(mount) for mount in mounts)
        self._before = None if is_on_a_volume else dict(self._files(folder))

    def keep(self, pod: str) -> None:
        """Each pod has a folder of its own, as workers and trials share the claim."""
        if self._before is None:
            return
        written = sorted(name for name, state in self._files(self._folder) if self._before.get(name) != state)
        if not written:
            return
        if self._folder / OUTPUTS not in self._mounts:
            fix = f"add a claim to deploy.volumes, at {self._folder / OUTPUTS}"
            say(f"warning: the job has no claim for its results, so it loses {listed(written)}\n  fix: {fix}")
            return
        place = Path(OUTPUTS, pod)
        try:
            for name in written:
                (self._folder / place / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._folder / name, self._folder / place / name)
        except OSError as error:
            cause = f"cannot copy {name} to the claim, so it goes with the pod: {error.strerror}"
            raise TflaunchError(
                cause, "enlarge the claim, or have the script put what it does not need in /tmp"
            ) from None
        say(f"copied {listed(written)} to {place}, which outlasts the pod")

    def _files(self, folder: Path) -> Iterator[tuple[str, tuple[int, int]]]:
        for path in folder.iterdir() if os.access(folder, os.R_OK | os.X_OK) else ():
            if path in self._mounts or path.name == "__pycache__" or path.is_symlink():
                continue
            if path.is_dir():
                yield from self._files(path)
            elif path.is_file():
                found = path.stat()
                yield str(path.relative_to(self._folder)), (found.st_size, found.st_mtime_ns)


def mount_points() -> set[Path]:
    lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    return {Path(line.split()[1].replace(r"\040", " ")) for line in lines}
