from __future__ import annotations

from pathlib import Path

import click

from tflaunch.protocol.errors import TflaunchError
from tflaunch.scaffold.project import Project


@click.command("init")
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--base", metavar="IMAGE", help="Build on this image, and keep its Python, TensorFlow and CUDA.")
def command(folder: Path, base: str | None) -> int:
    """Add a spec, a Dockerfile and manifests to a project. Never overwrites."""
    try:
        Project(folder, base).fill()
    except OSError as error:
        raise TflaunchError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return 0
