"""The image's entrypoint."""

import sys
from pathlib import Path

from tflaunch.cli.entrypoint import enter
from tflaunch.render.dependencies.system import warn_if_image_lacks_any

warn_if_image_lacks_any(Path(__file__).with_name("system.txt"))
enter(sys.argv[1:])
