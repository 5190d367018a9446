"""Cutting a step's graph where its replicas meet, so that each part can be compiled as one program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Node(NamedTuple):
    # The device that it is compiled for, or None if it is not compiled.
    owner: str | None
    # The places of the nodes that it waits for, which all come before it.
    after: Sequence[int]
    reads_batch: bool = False


def stages_of(nodes: Sequence[Node]) -> list[int]:
    """The nodes of one owner and stage make a program. No path leads out of a program and back into it.

    Work on the batch comes as early as it can, which frees the activations. Work on variables alone comes as late as
    it can, so that the optimizer's state is read where it is used, and not carried there as a copy.
    """

    def cost(earlier: int, later: int) -> int:
        return nodes[earlier].owner not in (None, nodes[later].owner)

    stages: list[int] = []
    is_tied: list[bool] = []
    for place, node in enumerate(nodes):
        stages.append(max((stages[each] + cost(each, place) for each in node.after), default=0))
        is_tied.append(node.reads_batch or node.owner is None or any(is_tied[each] for each in node.after))
    last = {node.owner: stage for stage, node in sorted(zip(stages, nodes), key=lambda pair: pair[0])}
    latest = [last[node.owner] for node in nodes]
    for place in reversed(range(len(nodes))):
        if not is_tied[place]:
            stages[place] = latest[place]
        for each in nodes[place].after:
            latest[each] = min(latest[each], stages[place] - cost(each, place))
    return stages
