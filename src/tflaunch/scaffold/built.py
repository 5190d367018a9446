"""What an image records of its build, and stopping a job whose project no longer fits the image."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from tflaunch.host.image import Built
from tflaunch.protocol.errors import SpecError
from tflaunch.protocol.project import APP, VENDORED
from tflaunch.render.system_packages import listed_in
from tflaunch.scaffold.declared import conda_files, find_declared
from tflaunch.scaffold.requirement_files import matching, read_text, without_comments
from tflaunch.spec.load import DEFAULT_NAME

ARCHIVES = ("*.whl", "*.tar.gz", "*.zip")


def digests_of(root: Path, dockerfile: str = "") -> dict[str, str]:
    """All that decides the image's packages, by the name of its file or key."""
    contents = dict(_contents(root))
    if (root / dockerfile).is_file():
        contents[dockerfile] = without_comments(read_text(root, Path(dockerfile))).encode()
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def _contents(root: Path) -> Iterator[tuple[str, bytes]]:
    found = find_declared(root)
    yield from ((str(path), text.encode()) for path, text in found.texts.items())
    yield from ((str(path), without_comments(read_text(root, path)).encode()) for path in conda_files(found))
    for path in (path for path in found.local if path != Path()):
        files = [path] if (root / path).is_file() else [path / name for name in matching(root / path, ARCHIVES)]
        yield from ((str(file), (root / file).read_bytes()) for file in files)
    for key in ("system_packages", "extras"):
        yield f"deploy.{key}", " ".join(sorted(listed_in(root / DEFAULT_NAME, key))).encode()


def check_project(built: Built, project: str, image: str) -> None:
    """`image` is the name to build it under."""
    if built.bound_to_app and not os.path.samefile(project, APP):
        raise SpecError(
            f"{', '.join(built.bound_to_app)} can be imported only from {APP}, and the project is at {project}",
            f"mount the project at {APP}, or use a build backend that installs it with a plain .pth file",
        )
    # A folder of bare code, mounted over /app, says nothing about dependencies.
    if built.digests is None or not (Path(project, VENDORED).is_dir() or find_declared(Path(project)).texts):
        return
    now = digests_of(Path(project), built.dockerfile if built.dockerfile in built.digests else "")
    if changed := sorted(name for name in now | built.digests if now.get(name) != built.digests.get(name)):
        file = "" if built.dockerfile == "Dockerfile" else f" -f {built.dockerfile}"
        target = "" if built.target == "gpu" else f" --target {built.target}"
        fix = (
            f"run `docker build{file}{target} -t {image} .` in the project's folder, and push the image if this job "
            "pulls it; under Compose, add --build"
        )
        if unseen := [name for name in changed if name not in built.digests]:
            fix += f". If that doesn't help, add the line `!{unseen[0]}` to the build's .dockerignore"
        raise SpecError(f"the image was built before a change to {', '.join(changed)}", fix)
