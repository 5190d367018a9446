"""`make bench`: each pair of docs/testing.md, timed side by side. Name some to run only those."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks import checkpoints, cluster, image, launch, memory, regressions, sweep, training, workers

BENCHMARKS = {
    "start": launch.start,
    "choose": launch.choose,
    "cache": launch.cache,
    "sweep": sweep.sweep,
    "mirrored": training.mirrored,
    "compiled": training.compiled,
    "second": training.second_gpu,
    "tiny": training.tiny,
    "check": training.check,
    "watch": memory.watch,
    "arrays": memory.arrays,
    "pieces": memory.pieces,
    "rows": workers.own_rows,
    "save": checkpoints.save,
    "reuse": checkpoints.reuse,
    "alarms": regressions.alarms,
    "edit": cluster.edit,
    "image": lambda scratch: image.main(),
}
ON_ENGINES = ("edit", "image")

parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
names = parser.parse_args().names or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"no such benchmark: {', '.join(unknown)}")

# An installed package has its bytecode, so the checkout must be allowed to write its own.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
for name in names:
    if name in ON_ENGINES and not (os.geteuid() == 0 and shutil.which("dockerd")):
        print(f"{name}: not measured; it needs root, and the programs that .ci/run installs")
        continue
    with tempfile.TemporaryDirectory() as scratch:
        BENCHMARKS[name](Path(scratch))
