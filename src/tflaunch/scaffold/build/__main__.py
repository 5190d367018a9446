"""`python -m tflaunch.scaffold.build STEP`, as the Dockerfile runs it."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
from packaging.markers import InvalidMarker
from packaging.requirements import InvalidRequirement

from tflaunch.cuda.wheel_clashes import wheel_clash
from tflaunch.host.image import BUILT_FILE, Built
from tflaunch.protocol.errors import SpecError, TflaunchError
from tflaunch.protocol.messages import report_error, say
from tflaunch.protocol.project import APP
from tflaunch.render.system_packages import listed_in
from tflaunch.scaffold.built import digests_of
from tflaunch.scaffold.declared import check_not_for_conda, find_declared
from tflaunch.spec.load import DEFAULT_NAME

TOOLS = Path("/opt/tflaunch")
CONTEXT, DECLARED, LISTS = Path("/project"), Path("/declared"), Path("/lists")


def declare(ignore_file: str = "", *flags: str) -> None:
    """Set the files that uv needs apart from the code, so that an edit to the code resolves nothing again."""
    if (CONTEXT / ignore_file).is_file():
        _drop_ignored(CONTEXT / ignore_file)
    found = find_declared(CONTEXT)
    if "--own-base" not in flags:
        check_not_for_conda(found)
    for notice in found.notices:
        say(notice)
    copy = DECLARED / "project"
    copy.mkdir(parents=True)
    if found.local or found.is_dynamic:
        # setuptools would take the folders that tflaunch adds for packages, and refuse to choose among them.
        shutil.copytree(CONTEXT, copy, True, lambda at, _: ["k8s"] if at == str(CONTEXT) else [], dirs_exist_ok=True)
    for path in found.texts:
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CONTEXT / path, copy / path)
    spec = CONTEXT / DEFAULT_NAME
    (DECLARED / "extras.json").write_text(json.dumps(sorted(listed_in(spec, "extras"))))
    git = ["git"] if found.mentions(r'git\+|"git": |\bgit = ') else []
    (DECLARED / "system.txt").write_text("\n".join(sorted({*listed_in(spec), *git})))


def _drop_ignored(ignore_file: Path) -> None:
    """Docker lets in new files that have no suffix, and its classic builder reads no file but `.dockerignore`."""
    from tflaunch.scaffold.build_context import files_let_in

    kept = files_let_in(CONTEXT, ignore_file)
    for path in sorted(CONTEXT.rglob("*"), reverse=True):
        if path.relative_to(CONTEXT) not in kept:
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


def resolve(*flags: str) -> None:
    """The flags are --own-base, or the locks of tflaunch's own image."""
    from tflaunch.scaffold.build.layers import tested_versions, write_layers
    from tflaunch.scaffold.build.resolve import Resolver
    from tflaunch.scaffold.build.uv import Uv

    found = find_declared(DECLARED / "project", json.loads((DECLARED / "extras.json").read_text()))
    tested = [tested_versions(), *((TOOLS / flag).read_text() for flag in flags if flag.endswith(".lock"))]
    with tempfile.TemporaryDirectory() as scratch:
        resolver = Resolver(Uv(_job_python(), found.root, Path(scratch)), found, tested, "--own-base" in flags)
        pins = resolver.resolve(os.environ.get("TEST_PACKAGES", "").lower() not in ("0", "false", "no"))
        write_layers(resolver, pins, LISTS)


def record(dockerfile: str, *flags: str) -> None:
    facts = json.loads((TOOLS / "code.json").read_text())
    if clash := wheel_clash(facts["site"]):
        raise clash
    content = hashlib.sha256()
    launcher, job = Path(sysconfig.get_path("purelib")), Path(facts["site"])
    described = [*job.glob("*.dist-info/RECORD"), *launcher.glob("tflaunch-*/RECORD"), Path("/var/lib/dpkg/status")]
    for path in filter(Path.is_file, sorted([*described, *Path(APP).rglob("*")])):
        content.update(b"%s\0%s" % (bytes(path), hashlib.sha256(path.read_bytes()).digest()))
    built = Built(
        python=_job_python(),
        content_id=content.hexdigest(),
        dockerfile=dockerfile,
        target="gpu" if os.environ.get("TFLAUNCH_REQUIRE_GPU") else "cpu",
        digests=None if "--for-any-project" in flags else digests_of(Path(APP), dockerfile),
        bound_to_app=facts["bound_to_app"],
    )
    BUILT_FILE.write_bytes(msgspec.json.encode(built))


def _job_python() -> str:
    return os.environ["JOB_PYTHON"]


STEPS: dict[str, Callable[..., None]] = {"declare": declare, "resolve": resolve, "record": record}

if __name__ == "__main__":
    try:
        STEPS[sys.argv[1]](*sys.argv[2:])
    except TflaunchError as error:
        report_error(error)
        sys.exit(error.status)
    except (msgspec.DecodeError, InvalidRequirement, InvalidMarker) as error:
        report_error(SpecError(f"the project's lock or its list of dependencies is malformed: {error}"))
        sys.exit(SpecError.status)
