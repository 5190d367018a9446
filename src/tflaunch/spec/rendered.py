"""What a rendered file puts in TFLAUNCH_SPEC_YAML where its container can read the spec's own file."""

from __future__ import annotations

import os
from collections.abc import Mapping

import msgspec.yaml
from msgspec import Struct

from tflaunch.protocol.errors import SpecError

KEY = "rendered"
RENDER_AGAIN = "run `tflaunch render --all`"
# Where GitHub and GitLab put the checkout.
CHECKOUT_VARIABLES = {"github": "GITHUB_WORKSPACE", "gitlab": "CI_PROJECT_DIR"}


class Rendered(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    target: str
    # In the container. A relative path starts at the checkout.
    spec: str
    profile: str | None = None
    gpus: str | None = None
    settings: tuple[str, ...] = ()
    # The GPUs that the file asks for, and a digest of each other key that shaped the container.
    granted: tuple[str, ...] = ()
    container: dict[str, str] = {}

    def path(self, environ: Mapping[str, str]) -> str:
        checkout = environ.get(CHECKOUT_VARIABLES.get(self.target, ""), "")
        return os.path.abspath(os.path.join(checkout, self.spec)).removeprefix(f"{os.getcwd()}/")


def read_rendered(text: str) -> Rendered | None:
    if not text.startswith(f"{KEY}:"):
        return None
    try:
        return msgspec.yaml.decode(text, type=dict[str, Rendered])[KEY]
    except msgspec.DecodeError as error:
        raise SpecError(f"TFLAUNCH_SPEC_YAML is not as this tflaunch renders it: {error}", RENDER_AGAIN) from None
