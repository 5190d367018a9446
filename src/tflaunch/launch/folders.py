"""The folders that a job writes to: expanding the variables in their names, and checking them ahead."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.files import expand_path
from tflaunch.spec.checkpoint import BARE_VARIABLE, INSTEAD_OF_URL, URL
from tflaunch.spec.load import LoadedSpec
from tflaunch.spec.model import Spec

SECTIONS = ("checkpoint", "report")
VARIABLE = re.compile(r"(?P<escape>\$)?\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^${}]*))?\})?", re.ASCII)


def with_variables_expanded(loaded: LoadedSpec, environ: Mapping[str, str]) -> LoadedSpec:
    variables = {**environ, **loaded.spec.env}
    spec = _with_folders(loaded.spec, lambda key, folder: _expand(folder, variables, loaded.where(key)))
    if spec.checkpoint.every and not spec.checkpoint.dir:
        unused = f"{loaded.where('checkpoint.every')}: nothing is saved, because checkpoint.dir is not set"
        loaded = replace(loaded, warnings=(*loaded.warnings, unused))
    return replace(loaded, spec=spec, warnings=(*loaded.warnings, *_missing_braces(loaded, variables)))


def _missing_braces(loaded: LoadedSpec, variables: Mapping[str, str]) -> Iterator[str]:
    """With ck/$SLURM_JOB_ID, every job would share one folder, and resume from another's checkpoints."""
    for section in SECTIONS:
        for name in dict.fromkeys(BARE_VARIABLE.findall(getattr(loaded.spec, section).dir or "")):
            if name in variables:
                where = loaded.where(f"{section}.dir")
                yield f"{where}: ${name} is part of the folder's name; for the variable's value, write ${{{name}}}"


def escaped(spec: Spec) -> Spec:
    """For a spec that was expanded here, and that another tflaunch will read."""
    return _with_folders(spec, lambda _, folder: folder.replace("${", "$${"))


def check_writable(loaded: LoadedSpec) -> None:
    """Refuse a folder that `run` could not write to. This makes nothing."""
    for section in SECTIONS:
        if written := getattr(loaded.spec, section).dir:
            folder = Path(expand_path(written))
            nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
            if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
                cause = "is read-only for this user" if os.path.isdir(nearest) else "is not a folder"
                raise SpecError(f"{loaded.where(f'{section}.dir')}: cannot write to {folder}: {nearest} {cause}")


def _with_folders(spec: Spec, change: Callable[[str, str], str]) -> Spec:
    for name in SECTIONS:
        if (section := getattr(spec, name)).dir:
            spec = replace(spec, **{name: replace(section, dir=change(f"{name}.dir", section.dir))})
    return spec


def _expand(folder: str, variables: Mapping[str, str], where: str) -> str:
    def value(match: re.Match[str]) -> str:
        if match["escape"]:
            return match[0][1:]
        if not (name := match["name"]):
            raise SpecError(
                f"{where}: in {folder}, `${{` is not followed by a name and `}}`",
                "write ${NAME} or ${NAME:-default}, or $${ for a literal ${",
            )
        # An empty one too, as all such jobs would share one folder.
        if not variables.get(name) and match["default"] is None:
            raise SpecError(f"{where}: the variable {name} is not set", f"set it, or write ${{{name}:-default}}")
        return variables.get(name) or match["default"]

    expanded = VARIABLE.sub(value, folder)
    if URL.match(expanded) or not expanded.strip():
        raise SpecError(f"{where}: {folder} gives `{expanded}`, which is not a folder's path", INSTEAD_OF_URL)
    return expanded
