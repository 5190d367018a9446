"""A Dockerfile, filled in from the parts of template/Dockerfile.in."""

import json
import re
from collections.abc import Sequence

from tflaunch.protocol.project import VENDORED
from tflaunch.scaffold.wheel import TEMPLATE

PROJECT = {"tools": VENDORED, "wheel": "@tools/*.whl", "entrypoint": "@tools/entrypoint.py", "code": "."}
PROJECT |= {"wheel_stage": "", "record_flag": "", "name": "Dockerfile", "ignore_file": ".dockerignore"}


def dockerfile(command: Sequence[str], base: str, own_base: bool = False, layout: dict[str, str] = PROJECT) -> str:
    _, *pieces = re.split(r"(?m)^#: (\w+)\n", (TEMPLATE / "Dockerfile.in").read_text())
    parts = {name: text.removesuffix("\n") for name, text in zip(pieces[::2], pieces[1::2], strict=True)} | layout
    parts["base_flag"] = " --own-base" if own_base else ""
    # What comes from the user is not searched for names.
    literal = {"command": json.dumps(command), "base": base}

    def fill(name: str) -> str:
        return literal.get(name) or re.sub(r"@(\w+)", lambda at: fill(at[1]), parts[name])

    return fill("on_own_base" if own_base else "on_debian") + "\n"
