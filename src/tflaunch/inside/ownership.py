"""Whose code a file is: the project's, an installed package's, Python's or tflaunch's."""

from __future__ import annotations

import enum
import functools
import os
import sys
from types import FrameType

from tflaunch.reuse.packages import installed_in, split_installed

_TFLAUNCH = os.path.dirname(os.path.dirname(__file__)) + "/"
_PYTHON = os.path.dirname(os.__file__) + "/"
# These are packages wherever they are, even in a checkout.
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras", "numpy")


class Author(enum.Enum):
    PROJECT = enum.auto()
    PACKAGE = enum.auto()
    PYTHON = enum.auto()
    TFLAUNCH = enum.auto()


def package_of(file: str) -> tuple[str, str] | None:
    """The site folder and the package, also after `pip install --target`."""
    if found := split_installed(file):
        return found
    for site in map(os.path.abspath, list(sys.path)):
        name = file[len(site) + 1 :].partition("/")[0].partition(".")[0]
        is_framework = name in _FRAMEWORKS and os.path.isfile(f"{site}/{name}/__init__.py")
        if file.startswith(f"{site}/") and (is_framework or name in installed_in(site)):
            return site, name
    return None


@functools.lru_cache(maxsize=None)
def author_of(file: str) -> Author:
    if file.startswith(_TFLAUNCH):
        return Author.TFLAUNCH
    if file.startswith(("<frozen", _PYTHON)) and not split_installed(file):
        return Author.PYTHON
    return Author.PACKAGE if package_of(os.path.abspath(file)) else Author.PROJECT


def is_projects_file(file: object) -> bool:
    return isinstance(file, str) and author_of(file) is Author.PROJECT


def is_projects(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or is_projects_file(getattr(module, "__file__", None))


def author_of_frame(frame: FrameType) -> Author:
    """By its module, as AutoGraph runs a copy of the code from a temporary file."""
    return author_of(str(frame.f_globals.get("__file__") or frame.f_code.co_filename))
