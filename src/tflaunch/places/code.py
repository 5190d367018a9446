"""Which files of the working folder leave this machine, and those files as an archive."""

from __future__ import annotations

import io
import os
import stat
import tarfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from tflaunch.protocol.errors import SpecError, TflaunchError
from tflaunch.protocol.project import VENDORED
from tflaunch.report.table import one_line
from tflaunch.scaffold.ignore_rules import IgnoreRules, escaped, walk
from tflaunch.scaffold.image_files import ImageFiles

MOST_BYTES = 500_000_000
# Once the limit is passed, the search for the largest files goes on this long.
SEARCH_S = 1.0
NEVER = f"**/.env\n**/.env.*\n**/.git\n**/__pycache__\nsweeps/*/trial-[0-9]*\n{VENDORED}"
# Tools keep their logins in hidden files, which few ignore files list.
HIDDEN = "**/.*"
WITHOUT_AN_IGNORE_FILE = "**/node_modules\n**/*.~*~\noutputs"


def ignore_files(image: ImageFiles) -> list[str]:
    """A file stays at home if either of them says so."""
    return [name for name in dict.fromkeys([image.ignore_file, ".dockerignore"]) if (image.folder / name).is_file()]


def rules_of(image: ImageFiles, own_folders: Iterable[str] = ()) -> list[IgnoreRules]:
    """`own_folders` are those that the job fills itself, such as its checkpoints'."""
    rules = [IgnoreRules.read(image.folder / name) for name in ignore_files(image)]
    own = (f"/{escaped(os.path.relpath(image.folder / folder, image.folder))}" for folder in own_folders)
    inside = (line for line in own if not line.startswith("/.."))
    asked_for = (line for each in rules for line in each.hidden_exceptions)
    always = IgnoreRules("\n".join([HIDDEN, *asked_for, NEVER, *inside]))
    return [*(rules or [IgnoreRules(WITHOUT_AN_IGNORE_FILE)]), always]


def files_to_send(folder: Path, rules: Sequence[IgnoreRules]) -> list[Path]:
    """With the folders among them."""
    sizes, total, give_up = {}, 0, float("inf")
    for path in walk(folder, rules, skip=lambda each: os.path.exists(each / "pyvenv.cfg")):
        found = (folder / path).lstat()
        if not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode) or stat.S_ISLNK(found.st_mode)):
            continue
        sizes[path] = found.st_size if stat.S_ISREG(found.st_mode) else 0
        if (total := total + sizes[path]) > MOST_BYTES:
            give_up = min(give_up, time.monotonic() + SEARCH_S)
        if time.monotonic() > give_up:
            break
    if total > MOST_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        lines = "".join(f"\n    {sizes[path] / 1e6:,.1f} MB  {one_line(str(path))}" for path in largest)
        raise SpecError(
            f"the files to send are over the limit of {MOST_BYTES // 10**6} MB. The largest:{lines}",
            "list data in .dockerignore, and give it to the job with deploy.volumes",
        )
    return list(sizes)


def write_archive(file: IO[bytes], folder: Path, paths: Iterable[Path], added: Mapping[str, bytes]) -> None:
    """A gzipped tar. Files keep their times, by which a job tells whether large ones have changed."""
    with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
        for path in (path for path in dict.fromkeys(paths) if str(path) not in added):
            try:
                archive.inodes.clear()  # type: ignore[attr-defined]  # So that a hard link is stored as a file.
                archive.add(folder / path, str(path), recursive=False, filter=_for_any_user)
            except OSError as error:
                cause = f"cannot send {one_line(str(path))}: {error.strerror or error}"
                raise TflaunchError(cause, "if the job does not need it, list it in .dockerignore") from None
        for name, content in added.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    file.seek(0)


def _for_any_user(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    return entry
