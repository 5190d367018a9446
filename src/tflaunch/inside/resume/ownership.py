"""Whether code is the user's own, which is compared and looked into, or an installed library's."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import sys
import sysconfig
from pathlib import Path

from tflaunch.protocol.inputs import is_installed

_PYTHON_AND_TFLAUNCH = (sysconfig.get_paths()["stdlib"], "<frozen", str(Path(__file__).parents[2]) + "/")
# These are libraries wherever they are, even in a checkout.
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras", "numpy")


def is_users_file(file: str | None) -> bool:
    if not file or is_installed(str(file)) or str(file).startswith(_PYTHON_AND_TFLAUNCH):
        return False
    frameworks = tuple(name for name in _FRAMEWORKS if name in sys.modules)
    return not f"{file}/".startswith(_libraries_elsewhere(tuple(sys.path), frameworks))


def is_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or is_users_file(getattr(module, "__file__", None))


@functools.lru_cache(maxsize=8)
def _libraries_elsewhere(path: tuple[str, ...], frameworks: tuple[str, ...]) -> tuple[str, ...]:
    """The packages and modules outside site-packages, as after `pip install --target`, each with a final slash."""
    places = {os.path.dirname(getattr(sys.modules[name], "__file__", None) or "") for name in frameworks} - {""}
    for folder in (os.path.abspath(each) for each in path if not is_installed(f"{each}/")):
        for package in importlib.metadata.distributions(path=[folder]):
            # Only an installed copy has this file. The metadata beside a project's own source does not.
            record = package.read_text("RECORD") or ""
            places.update(os.path.join(folder, line.split(",")[0].split("/")[0]) for line in record.splitlines())
    return tuple(f"{place}/" for place in places)
