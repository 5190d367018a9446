"""The keys that the image's build reads, and when `deploy.system_packages` would have no effect."""

from __future__ import annotations

import re
from pathlib import Path

from tflaunch.render.workload import Workload
from tflaunch.spec.document import parse
from tflaunch.spec.layers import Layers, profile_names
from tflaunch.spec.load import DEFAULT_NAME


def listed_in(spec: Path, key: str = "system_packages") -> set[str]:
    """What every profile lists under this key of `deploy`, since all profiles run the same Dockerfile's images."""
    if not spec.is_file():
        return set()
    document, listed = parse(spec.read_bytes(), spec.name), set()
    for profile in (None, *profile_names(document)):
        layers = Layers()
        layers.add_document(document, profile)
        listed |= set(layers.merged.get("deploy", {}).get(key, ()))
    return listed


def notice_if_not_installed(job: Workload) -> None:
    missing = set(job.deploy.system_packages)
    if not missing:
        return
    named = job.deploy.compose.build
    for path in map(job.host_path, [named, f"{named}/Dockerfile"] if named else ["Dockerfile", "tflaunch.Dockerfile"]):
        if path.is_file() and (project := re.search(r"(?m)^COPY (\S+) /project/$", path.read_text(errors="replace"))):
            missing -= listed_in(path.parent / project[1] / DEFAULT_NAME)
    if missing:
        job.notice(
            "deploy.system_packages",
            f"no build installs {', '.join(sorted(missing))}: only a Dockerfile that this tflaunch's `init` wrote "
            f"does, from the {DEFAULT_NAME} beside it. With another Dockerfile, install them there",
        )
