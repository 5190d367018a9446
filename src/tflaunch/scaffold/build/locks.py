"""A project's lock, checked and exported by the tool that wrote it."""

from __future__ import annotations

from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tflaunch.protocol.errors import SpecError
from tflaunch.scaffold.build.pins import Pins, hashes_in, keep_hashed_files, read_pins
from tflaunch.scaffold.build.uv import ToolFailed, Uv
from tflaunch.scaffold.declared import PIPFILE, PYPROJECT, Declared
from tflaunch.scaffold.extras import extras_in, groups_in, table
from tflaunch.scaffold.requirement_files import read_text


def tool_of(found: Declared) -> str | None:
    """The name of the lock. A tool whose own tables list packages or their sources makes one if there is none."""
    if found.lock:
        return found.lock.name
    for tool in ("poetry", "pdm"):
        if {"dependencies", "dev-dependencies", "group", "source"}.intersection(table(found.pyproject, "tool", tool)):
            return f"{tool}.lock"
    return "Pipfile.lock" if PIPFILE in found.texts else None


def export(uv: Uv, found: Declared, optional: Sequence[str]) -> Pins:
    """`optional` names extras and groups."""
    exporters = {"uv.lock": _uv, "poetry.lock": _poetry, "pdm.lock": _pdm, "Pipfile.lock": _pipenv}
    return exporters.get(tool_of(found) or "", _pylock)(uv, found, optional)


def options_for(found: Declared, optional: Sequence[str], extra: str = "--extra", group: str = "--group") -> list[str]:
    """A name may be both an extra's and a group's. The tool refuses one that is neither."""
    extras, groups = extras_in(found.pyproject), groups_in(found.pyproject)
    options = [f"{group}={name}" for name in optional if name in groups]
    return options + [f"{extra}={name}" for name in optional if name in extras or name not in groups]


def _renew(command: str) -> str:
    return f"if the lock is out of date, run `{command}` and build again"


def _uv(uv: Uv, found: Declared, optional: Sequence[str]) -> Pins:
    command = ["uv", "export", "--locked", "--format", "pylock.toml", "--python", uv.python, "--no-default-groups"]
    # The root of a workspace need not be a project.
    members = [] if "project" in found.pyproject else ["--all-packages"]
    return read_pins(uv.run(*command, *members, *options_for(found, optional), fix=_renew("uv lock")), uv.markers)


def _poetry(uv: Uv, found: Declared, optional: Sequence[str]) -> Pins:
    uv.variables |= {"POETRY_VIRTUALENVS_CREATE": "false", "POETRY_KEYRING_ENABLED": "false"}
    if not found.lock:
        uv.run(uv.tool("poetry"), "lock")
    command = ["export", "--format", "pylock.toml", *options_for(found, optional, "--extras", "--with")]
    return read_pins(uv.run(uv.tool("poetry"), *command, fix=_renew("poetry lock")), uv.markers)


def _pdm(uv: Uv, found: Declared, optional: Sequence[str]) -> Pins:
    uv.variables |= {"PDM_CHECK_UPDATE": "false", "PDM_PYTHON": uv.python, "PDM_USE_VENV": "false"}
    pdm, fix = uv.tool("pdm"), _renew("pdm lock --update-reuse")
    if not found.lock:
        uv.run(pdm, "lock", "--group=:all")
    # With no group named, PDM would add every group for development.
    others = [name for name in groups_in(found.pyproject) if name not in optional]
    groups = [*(f"--group={name}" for name in ("default", *optional)), *(f"--without={name}" for name in others)]

    def exported() -> Pins:
        return read_pins(uv.run(pdm, "export", "--format", "pylock", *groups, fix=fix), uv.markers)

    pins = exported()
    try:
        uv.run(pdm, "lock", "--check", fix=fix)
    except ToolFailed as stale:
        # An older PDM hashed the project differently. Its lock is current if locking again changes no version.
        lock = uv.root / "pdm.lock"
        original = lock.read_bytes()
        try:
            uv.run(pdm, "lock", "--update-reuse", fix=fix)
            again = exported()
        finally:
            lock.write_bytes(original)
        if any(pins.get(name, {}).get("version") != again.get(name, {}).get("version") for name in pins | again):
            raise stale
    return pins


def _pipenv(uv: Uv, found: Declared, optional: Sequence[str]) -> Pins:
    pipenv = uv.tool("pipenv")
    uv.run(pipenv, *(["verify"] if found.lock else ["--python", uv.python, "lock"]), fix=_renew("pipenv lock"))
    categories = ",".join(["packages", *("dev-packages" if name == "dev" else name for name in optional)])
    text = uv.run(pipenv, "requirements", "--hash", "--categories", categories)
    pins = uv.compile("--no-deps", "--no-config", uv.listing(text.splitlines()))
    keep_hashed_files(pins, hashes_in([text]))
    return pins


def _pylock(uv: Uv, found: Declared, optional: Sequence[str]) -> Pins:
    assert found.lock
    chosen = {"extras": set(optional), "dependency_groups": set(optional)}
    pins = read_pins(read_text(found.root, found.lock), uv.markers | chosen)
    # The format keeps no trace of what was locked, so the project's own list is checked against it.
    lists = [table(found.pyproject, "project").get("dependencies", ())]
    lists += [each(found.pyproject).get(name, ()) for name in optional for each in (extras_in, groups_in)]
    own = canonicalize_name(table(found.pyproject, "project").get("name", ""))
    for wanted in (Requirement(line) for lines in lists for line in lines if isinstance(line, str)):
        name = canonicalize_name(wanted.name)
        if name in (own, "tflaunch") or (wanted.marker and not wanted.marker.evaluate(uv.markers)):
            continue
        if name not in pins or not wanted.specifier.contains(pins[name].get("version", "0"), prereleases=True):
            raise SpecError(
                f"{found.lock} does not have {wanted}, which {PYPROJECT} asks for",
                f"renew it with the tool that wrote it, as in `uv pip compile {PYPROJECT} -o {found.lock}`",
            )
    return pins
