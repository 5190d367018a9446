"""Prints the commands that put a shell on a simulated machine: eval "$(python -m tests.simulator dgx8)"."""

import argparse
import os
import shlex
import tempfile
from pathlib import Path

from tests import simulator
from tests.docs.guides import AS_ON_A_HOST
from tests.support import Machine

parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
parser.add_argument("host", choices=sorted(path.stem for path in simulator.HOSTS.glob("*.txt")))
host = parser.parse_args().host
root = Path(tempfile.mkdtemp(prefix="tflaunch-simulator-"))
machine = Machine(root, simulator.build(root / "driver"), host)
for name, value in (machine.env | AS_ON_A_HOST).items():
    if os.environ.get(name) != value:
        print(f"export {name}={shlex.quote(value)}")
