"""Turning an error in a replicated step into a reason to stay on one device."""

from __future__ import annotations

import re
import traceback

import tensorflow as tf

from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.safety import Obstacle
from tflaunch.inside.replicas.tracing import NeedsWholeBatch
from tflaunch.inside.watch.memory import is_out_of_memory
from tflaunch.protocol.messages import debug

DECORATION = re.compile(r"\x1b\[\dm|\{\{function_node .*?\}\}|\(\d+\) [A-Z_]+:")
FRAMING = ("File ", "Exception encountered", "Graph execution", "Detected at", "[[", "(", "<", "Arguments", "in user")
COUNTS = ("root error", "successful operations", "derived errors")


def raise_if_final(task: Task, error: Exception) -> None:
    """One device would need more memory still; and after a failed operation, other workers may be waiting in one."""
    if is_out_of_memory(error) or (task.group.spans_workers and isinstance(error, tf.errors.OpError)):
        raise error


def obstacle_for(task: Task, error: Exception) -> Obstacle:
    raise_if_final(task, error)
    debug("".join(traceback.format_exception(type(error), error, error.__traceback__)))
    if isinstance(error, NeedsWholeBatch):
        return Obstacle(summary_of(error).rpartition(": ")[2])
    fix = "try `strategy: {all_reduce: copy}`" if "NCCL" in str(error) else "fix the cause of that error"
    return Obstacle(f"its step fails {task.group.where} ({summary_of(error)})", fix)


def summary_of(error: Exception) -> str:
    """The line of a Keras or TensorFlow error that says what happened."""
    lines = [line.strip() for line in DECORATION.sub("", str(error)).splitlines()]
    telling = [line for line in lines if line and not line.startswith(FRAMING) and not any(map(line.count, COUNTS))]
    return f"{type(error).__name__}: {telling[0][:200]}" if telling else type(error).__name__
