"""The image's entrypoint."""

import sys

from tflaunch.cli.entrypoint import enter

enter(sys.argv[1:])
