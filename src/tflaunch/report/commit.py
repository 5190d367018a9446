"""The commit that a job's code is from. dulwich reads it, since an image has no git."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Mapping
from pathlib import Path

from tflaunch.protocol.project import find_project
from tflaunch.report.model import Commit

# Without git, GitHub's checkout is an archive with no .git.
COMMIT_VARIABLES = ("GITHUB_SHA", "CI_COMMIT_SHA")


class CommitReader:
    """`commit` gains detail as a thread learns it, since comparing a large tree takes long."""

    def __init__(self, folder: str, environ: Mapping[str, str]) -> None:
        stated = next(filter(None, map(environ.get, COMMIT_VARIABLES)), None)
        self.commit = Commit(stated) if stated else None
        self.thread = threading.Thread(target=self._read, args=(folder,), daemon=True)

    def _read(self, folder: str) -> None:
        if not find_project(folder, mark=".git"):
            return
        from dulwich import porcelain  # Slow to import.
        from dulwich.repo import Repo

        # A repository with no commit, or in a format that is too new, is recorded as far as it can be read.
        with contextlib.suppress(Exception), Repo.discover(folder) as repository:
            self.commit = Commit(repository.head().decode())
            staged, unstaged, untracked = porcelain.status(repository, untracked_files="normal")
            new = [Path(repository.path, os.fsdecode(name)) for name in untracked]
            has_new_code = any(path.suffix == ".py" or (path.is_dir() and any(path.rglob("*.py"))) for path in new)
            self.commit = Commit(self.commit.id, not (any(staged.values()) or unstaged or has_new_code))
