"""The image that the launcher runs in, where tflaunch's Dockerfile built it."""

from __future__ import annotations

import functools
from pathlib import Path

import msgspec
from msgspec import Struct

# In the launcher's own environment, so that a tflaunch which the user installs in the image is not misled by it.
BUILT_FILE = Path(__file__).resolve().parents[2] / "tflaunch-image.json"
# Set by `run --image`, which can ask the engine.
IMAGE_VARIABLE, IMAGE_ID_VARIABLE = "TFLAUNCH_IMAGE", "TFLAUNCH_IMAGE_ID"


class Built(Struct, frozen=True, kw_only=True):
    # The job's, which is not the launcher's.
    python: str
    # Of the packages and the code. A container cannot learn the ID that its engine has for the image.
    content_id: str
    dockerfile: str
    target: str
    # Of the project's dependencies. None in tflaunch's own image, which is not made for any one project.
    digests: dict[str, str] | None
    # The project's packages whose editable installs name /app in a way that cannot be redirected.
    bound_to_app: list[str]


@functools.cache
def this_image() -> Built | None:
    return msgspec.json.decode(BUILT_FILE.read_bytes(), type=Built) if BUILT_FILE.exists() else None
