"""The image beside a plain one: its size, and a rebuild.

Run as root, with the programs that .ci/run installs: .venv/bin/python -m benchmarks.image
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pairs import spread
from tests.containers.engine import Engine, copy_checkout
from tests.support import ROOT

IMAGE = "tflaunch:benchmark"
BASELINE = "tflaunch:baseline"
EDITS = 3


def seconds_to_build(engine, *arguments):
    start = time.perf_counter()
    engine.build(*arguments)
    return time.perf_counter() - start


def rebuild(engine, rounds):
    firsts, edits, ratios, redone = [], [], [], set()
    with tempfile.TemporaryDirectory() as scratch:
        context = copy_checkout(Path(scratch, "checkout"))
        for _ in range(rounds):
            firsts.append(seconds_to_build(engine, IMAGE, context, "--no-cache"))
            for _ in range(EDITS):
                before = engine.inspect(IMAGE)["RootFS"]["Layers"]
                with (context / "app/train.py").open("a") as script:
                    script.write(f"# {os.urandom(8).hex()}\n")
                edits.append(seconds_to_build(engine, IMAGE, context))
                ratios.append(edits[-1] / firsts[-1])
                redone.add(len(set(engine.inspect(IMAGE)["RootFS"]["Layers"]) - set(before)))
    print(f"rebuild after an edit / first build: {spread(ratios, 4)}; at most 0.03")
    print(f"  first {spread(firsts, 0)} s, rebuild {spread(edits, 2)} s, layers redone: {max(redone)}")


def size(engine):
    engine.build(BASELINE, ROOT / "benchmarks", "--file", ROOT / "benchmarks/baseline.Dockerfile")
    ours, plain = (engine.inspect(image)["Size"] / 1e9 for image in (IMAGE, BASELINE))
    print(f"GPU image / Debian with tensorflow[and-cuda]: {ours / plain:.3f}; at most 0.75")
    print(f"  {ours:.2f} GB and {plain:.2f} GB; largest layer {max(engine.layer_sizes(IMAGE)) / 1e9:.2f} GB")
    engine.docker("rmi", BASELINE)


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--builds", type=int, default=2, help="builds from nothing, each followed by three edits")
    arguments = parser.parse_args(arguments)
    engine = Engine()
    engine.start(online=True)
    try:
        engine.import_base()
        rebuild(engine, arguments.builds)
        size(engine)
        engine.docker("rmi", IMAGE)
        engine.docker("image", "prune", "--force")
    finally:
        engine.stop()


if __name__ == "__main__":
    main(sys.argv[1:])
