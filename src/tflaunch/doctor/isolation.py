"""Running one of doctor's checks where a hang or a crash cannot take doctor with it."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from tflaunch.host.isolation import Isolated, NoAnswer

T = TypeVar("T")


def isolated(function: Callable[[], T], timeout: float) -> T | NoAnswer:
    """The result of `function`, called in a forked child."""

    def answers() -> Iterator[bytes]:
        try:
            yield pickle.dumps(function())
        except Exception as error:
            yield pickle.dumps(NoAnswer(False, f"failed with {error!r}"))

    with Isolated(answers) as child:
        answer = child.answer(timeout)
    return answer if isinstance(answer, NoAnswer) else cast(T, pickle.loads(answer))
