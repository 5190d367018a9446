"""The versions that decide a run's numbers."""

from __future__ import annotations

import platform
import re

from tflaunch.protocol import cuda
from tflaunch.protocol.version import __version__

DECISIVE = re.compile(r"tensorflow(-cpu)?|(tf-)?keras|numpy|nvidia-(?!ml-py).*")


def software_versions() -> dict[str, str]:
    site = cuda.tensorflow_site()
    installed = sorted(cuda.installed_versions(site).items()) if site else []
    decisive = {name: version for name, version in installed if DECISIVE.fullmatch(name)}
    return {"python": platform.python_version(), "tflaunch": __version__, **decisive}
