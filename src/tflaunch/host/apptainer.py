"""Recognising Apptainer, or Singularity, whose flags are not Docker's."""

from __future__ import annotations

from collections.abc import Mapping

VARIABLES = ("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")


def under_apptainer(environ: Mapping[str, str]) -> bool:
    return any(map(environ.get, VARIABLES))


def bind_advice(environ: Mapping[str, str], folder: str) -> str | None:
    """For a folder that Apptainer shares with the host unless it is told not to."""
    return f"start Apptainer without `--contain`, or with `--bind {folder}`" if under_apptainer(environ) else None
