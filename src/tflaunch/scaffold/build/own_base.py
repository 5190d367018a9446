"""What the user's own base image has installed, offered to uv as wheels so that it is kept wherever it fits."""

from __future__ import annotations

import contextlib
import re
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tflaunch.scaffold.build.uv import Uv
from tflaunch.scaffold.extras import BUILDS


def offer_installed(uv: Uv, folder: Path) -> dict[str, str]:
    """Fill the folder, and return the versions. A vendor's build, such as 2.17.0+nv25.2, is on no index."""
    folder.mkdir()
    versions: dict[str, str] = {}
    for listed, version, requires in uv.installed:
        name = "tensorflow" if canonicalize_name(listed) in BUILDS else canonicalize_name(listed)
        # A distribution's own packages may have versions and requirements that no installer accepts.
        with contextlib.suppress(ValueError):
            lines = [str(Requirement(line)) for line in requires if not re.search("and.cuda", line)]
            if name not in versions:
                versions[name] = str(Version(version))
                _write_wheel(folder, name, versions[name], lines)
    return versions


def _write_wheel(folder: Path, name: str, version: str, requires: list[str]) -> None:
    stem = f"{name.replace('-', '_')}-{version}"
    extras = sorted(set(re.findall(r'extra == "(.*?)"', " ".join(requires))))
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [*(f"Provides-Extra: {extra}" for extra in extras), *(f"Requires-Dist: {line}" for line in requires)]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join([*fields, ""]))
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
