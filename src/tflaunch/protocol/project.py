"""Which copy of the project a container runs: the folder that is mounted or checked out, or else the image's own.

The image has this file as a module of its own too, which each Python calls as it starts. So it imports nothing of ours.
"""

from __future__ import annotations

import os
import sys

APP = "/app"
VENDORED = ".tflaunch"
PROJECT_VARIABLE = "TFLAUNCH_PROJECT"


def find_project(*paths: str, mark: str = VENDORED) -> str | None:
    """The nearest folder with that mark, at or above the first of these paths, or else a later one."""
    for folder in map(os.path.abspath, paths):
        while folder != os.path.dirname(folder):
            if os.path.exists(os.path.join(folder, mark)):
                return folder
            folder = os.path.dirname(folder)
    return None


def add_to_path(folders: list[str]) -> None:
    """Make these folders of the project importable, as an editable install of it would."""
    if PROJECT_VARIABLE not in os.environ:
        here = os.path.realpath("/proc/self/cwd")
        # A checkout may lack VENDORED, which only the image's build needs.
        is_copy = any(_packages_in(APP, folder) & _packages_in(here, folder) for folder in {*folders, "src"})
        os.environ[PROJECT_VARIABLE] = find_project(here) or (here if is_copy else APP)
    project = os.environ[PROJECT_VARIABLE]
    if not os.path.exists(os.path.join(project, "src", "__init__.py")):
        folders = [*folders, "src"]
    paths = (os.path.normpath(os.path.join(project, folder)) for folder in folders)
    sys.path += [path for path in dict.fromkeys(paths) if os.path.isdir(path) and path not in sys.path]


def _packages_in(project: str, folder: str) -> set[str]:
    path = os.path.join(project, folder)
    names = os.listdir(path) if os.path.isdir(path) and os.access(path, os.R_OK) else []
    return {name for name in names if folder != "." or os.path.exists(os.path.join(path, name, "__init__.py"))}
