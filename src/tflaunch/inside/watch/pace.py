"""How fast a fit's steady steps were, in bounded memory however long it runs."""

from __future__ import annotations

MOST_STRETCHES = 32


class Pace:
    """Equal stretches of steps. A slow step in every ten shows in each stretch, and a single recompile in only one."""

    def __init__(self) -> None:
        self._stretches: list[tuple[int, float]] = []
        self._calls_each, self._calls = 1, 0
        self._steps, self._seconds = 0, 0.0

    def add(self, steps: int, seconds: float) -> None:
        self._calls, self._steps, self._seconds = self._calls + 1, self._steps + steps, self._seconds + seconds
        if self._calls < self._calls_each:
            return
        self._stretches.append((self._steps, self._seconds))
        self._calls, self._steps, self._seconds = 0, 0, 0.0
        if len(self._stretches) == MOST_STRETCHES:
            pairs = zip(self._stretches[::2], self._stretches[1::2])
            self._stretches = [(first[0] + second[0], first[1] + second[1]) for first, second in pairs]
            self._calls_each *= 2

    def summary(self) -> dict[str, object]:
        speeds = [float(f"{steps / seconds:.4g}") for steps, seconds in self._stretches if steps > 0 and seconds > 0]
        return {"speeds": speeds, "steady_steps": self._steps + sum(steps for steps, _ in self._stretches)}
