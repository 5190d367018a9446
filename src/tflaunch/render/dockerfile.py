"""A Dockerfile, filled in from the parts of template/Dockerfile.in."""

import json
import re
from collections.abc import Sequence

from tflaunch.render.wheel import PACKAGE

TEMPLATE = PACKAGE / "template"
VENDORED = ".tflaunch"
PROJECT = {"tools": VENDORED, "wheel": "@tools/*.whl", "wheel_stage": "", "entrypoint": "@tools/entrypoint.py"}
PROJECT |= {"requirements": "requirements*.txt", "code": "."}


def dockerfile(command: Sequence[str], layout: dict[str, str] = PROJECT) -> str:
    _, *pieces = re.split(r"(?m)^#: (\w+)\n", (TEMPLATE / "Dockerfile.in").read_text())
    parts = {name: text.removesuffix("\n") for name, text in zip(pieces[::2], pieces[1::2], strict=True)} | layout

    def fill(name: str) -> str:
        return json.dumps(command) if name == "command" else re.sub(r"@(\w+)", lambda at: fill(at[1]), parts[name])

    return fill("image") + "\n"
