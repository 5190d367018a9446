"""`deploy.system_packages`: what a build installs with apt, and when the key would have no effect."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import TYPE_CHECKING

from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.messages import say
from tflaunch.spec.document import parse
from tflaunch.spec.layers import Layers, profile_names
from tflaunch.spec.load import DEFAULT_NAME

# Every start of a container imports this module.
if TYPE_CHECKING:
    from tflaunch.render.workload import Workload

OPENGL = ("libgl1", "libglib2.0-0")
COMPILER = ("build-essential", "python3-dev")
# Python packages that cannot be compiled or used without these.
NEEDED_BY = {
    **dict.fromkeys(("opencv-python", "opencv-contrib-python", "imgaug", "mediapipe"), OPENGL),
    **dict.fromkeys(("ffmpeg-python", "pydub"), ("ffmpeg",)),
    **dict.fromkeys(("graphviz", "pydot"), ("graphviz",)),
    "dlib": (*COMPILER, "cmake"),
    "psycopg2": (*COMPILER, "libpq-dev"),
    "lightgbm": ("libgomp1",),
    "pytesseract": ("tesseract-ocr",),
}


def listed_in(spec: Path) -> set[str]:
    """The packages of every profile, since all profiles run the same Dockerfile's images."""
    if not spec.is_file():
        return set()
    document, packages = parse(spec.read_bytes(), spec.name), set()
    for profile in (None, *profile_names(document)):
        layers = Layers()
        layers.add_document(document, profile)
        packages |= set(layers.merged.get("deploy", {}).get("system_packages", ()))
    return packages


def warn_if_image_lacks_any(installed: Path) -> None:
    """A mounted project's spec may be newer than the image. The job itself reports a spec that is wrong."""
    with contextlib.suppress(OSError, SpecError):
        if missing := sorted(listed_in(Path(DEFAULT_NAME)) - set(installed.read_text().split())):
            say(f"warning: deploy.system_packages: this image was built without {', '.join(missing)}; build it again")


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
