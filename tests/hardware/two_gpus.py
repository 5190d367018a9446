"""Two GPUs beside one. The same code runs on real GPUs and on the simulated driver."""

import json
from pathlib import Path
from typing import NamedTuple

MODELS = ("convolutional", "transformer", "subclassed")


class Pair(NamedTuple):
    model: str
    one: dict
    two: dict
    said: str

    def ratio(self, figure):
        return self.two[figure] / self.one[figure]

    @property
    def loss_difference(self):
        return max(abs(a - b) / abs(a) if a else 0 for a, b in zip(self.one["losses"], self.two["losses"], strict=True))


def train(machine, model, steps, *options, env=None):
    script, runs = Path(__file__).with_name("train_one.py"), []
    for count in (1, 2):
        runs.append(
            machine.tflaunch("run", f"--gpus=count={count}", *options, script, model, steps, env=env, timeout=900)
        )
        assert runs[-1].returncode == 0, runs[-1].stderr
    return Pair(model, *(json.loads(each.stdout) for each in runs), runs[1].stderr)


def table(pairs):
    banner = [
        line.removeprefix("tflaunch: ") for line in pairs[0].said.splitlines() if line.startswith("tflaunch: /GPU")
    ]
    lines = [
        "| Model | Step on one, ms | On two | Peak on one, MiB | On each of two | Largest change in loss |",
        "|---" * 6 + "|",
    ]
    for pair in pairs:
        figures = (f"{run[figure]:.1f}" for figure in ("step_ms", "peak_mib") for run in (pair.one, pair.two))
        lines.append(f"| {pair.model} | {' | '.join(figures)} | {pair.loss_difference:.2%} |")
    return "\n".join([*banner, "", *lines])
