"""What follows from a check's verdict, and what the user is told of a step that runs on the replicas."""

from __future__ import annotations

from tflaunch import releases
from tflaunch.inside.compat.model import Mode
from tflaunch.inside.notices import script_place
from tflaunch.inside.replicas import safety
from tflaunch.inside.replicas.check.check import Verdict
from tflaunch.inside.replicas.group import Task
from tflaunch.inside.replicas.safety import Obstacle
from tflaunch.inside.replicas.step import ReplicatedStep
from tflaunch.protocol.messages import debug

NAME_THE_STRATEGY = (
    f"{safety.WRITE_A_LOOP}, or set `strategy: mirrored` (`multi_worker` with workers) to accept other numbers"
)


class StaysOnOneDevice(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def accept(task: Task, verdict: Verdict, *, within_fit: bool, is_first: bool) -> None:
    """Raise StaysOnOneDevice, or warn of what the check has found."""
    job, adapter, mode, group = task
    debug(f"check of the {mode.value} step: {verdict._replace(recipe=verdict.recipe._replace(merges=()))}")
    step = "step" if mode is Mode.TRAIN else "validation step"
    is_forced = job.plan.strategy_named and within_fit and not (mode is Mode.TEST and adapter.overrides("test_step"))
    is_forced = is_forced and not group.in_pieces
    version = adapter.keras.__version__
    has_own = safety.has_own_code if group.in_pieces else safety.has_own_step_or_loss
    is_keras_own = not has_own(adapter, mode) and (
        releases.release_of(version) < (3,) or releases.KERAS.covers(version)
    )
    logs = ", ".join(verdict.wrong_logs)
    if difference := verdict.difference or ("" if within_fit and not group.in_pieces else logs):
        cause = f"in a check of the {step}, {difference} {group.where} differs from {group.whose}"
        if not is_forced:
            raise StaysOnOneDevice(Obstacle(cause, NAME_THE_STRATEGY))
        job.notice(f"warning: {script_place()}: {cause}; continuing, because the spec names its strategy")
    elif verdict.doubt:
        cause = f"a check of the {step} cannot show {group.whose} numbers {group.where}, because {verdict.doubt}"
        if not (is_forced or (is_keras_own and within_fit)):
            raise StaysOnOneDevice(Obstacle(cause, NAME_THE_STRATEGY))
        job.notice(f"warning: {script_place()}: {cause}; it runs {group.where} unchecked")
    elif logs:
        job.notice(
            f"warning: {script_place()}: the logged {logs} differs from one device's, because each replica "
            "computes it from its own rows; the weights are not affected"
        )
    if verdict.open_logs and is_first:
        job.notice(
            f"warning: {script_place()}: the logged {', '.join(verdict.open_logs)} was zero in a check of the "
            f"{step}, so it is taken to be a mean over the rows; if it is a sum, log it with a keras.metrics.Sum"
        )


def say_uncompiled(task: Task, what: str, cause: str) -> None:
    text = f"{what}the {task.mode.value} step runs without XLA {task.group.where}, which one device would use ({cause})"
    task.job.notice(f"warning: {script_place()}: {text}")


def say_what_differs(step: ReplicatedStep, rows: int, *, has_noise: bool) -> None:
    job, adapter, _, group = step.task
    if group.replicas > 1:
        job.notice(f"fit runs on {group.replicas} replicas, which share each batch", warning=False)
    if group.in_pieces and job.plan.pieces:
        job.notice(f"fit runs each batch in {job.plan.pieces} pieces", warning=False)
    kinds = ", ".join(safety.noisy_layers(adapter)) or "The step's noise"
    if has_noise and group.replicas > 1:
        job.notice(f"{kinds}: acts per replica, so numbers differ a little from one device's")
    elif has_noise:
        job.notice(f"{kinds}: draws other numbers in pieces than for a whole batch, so results differ a little")
    if step.has_own_statistics and group.in_pieces:
        job.notice(f"warning: {script_place()}: batch norm acts on each piece alone, so numbers differ")
    elif step.has_own_statistics:
        fix = (
            "it cannot be synchronized inside a tf.function, a loop or a condition"
            if step.synchronizes
            else "for one device's, set `strategy.batch_norm: synchronized`"
        )
        text = f"batch norm acts per replica, on {rows // group.replicas} rows, so numbers differ; {fix}"
        job.notice(f"{script_place()}: {text}")
    if adapter.optimizers() != adapter.inner_optimizers() and group.replicas > 1:
        job.notice("with loss scaling, replicas and one device may differ in which overflowing steps they skip")
