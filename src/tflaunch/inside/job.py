"""Everything that tflaunch knows inside one process of a job."""

from __future__ import annotations

import enum
import os
import threading
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeVar, cast

from tflaunch.inside.imports import ImportHooks
from tflaunch.inside.notices import Notices
from tflaunch.protocol.errors import TflaunchError
from tflaunch.protocol.handoff import Handoff

if TYPE_CHECKING:
    from tflaunch.inside.compat.protocols import Strategy
    from tflaunch.protocol.peers import Peers

POOL_ARGUMENTS = (b"from multiprocessing.", b"--multiprocessing-fork", b"joblib.externals.loky.", b"loky.backend.")
State = TypeVar("State")


class PlannedStrategy(enum.Enum):
    """How far the plan's strategy has come: NOT_BUILT, BUILDING, BUILT and, with `scope: script`, ENTERED."""

    NOT_BUILT = enum.auto()
    # A strategy that is made now is tflaunch's, not the script's. A build that fails goes back to NOT_BUILT.
    BUILDING = enum.auto()
    BUILT = enum.auto()
    # This started TensorFlow's runtime before the script's first line, so its device set-up comes too late.
    ENTERED = enum.auto()


class ScriptStrategy(enum.IntEnum):
    """What the script has done about strategies itself. It only ever rises."""

    NONE = 0
    MADE = 1
    # A cluster is joined once, so from here on the script decides which fits the workers share.
    JOINED_CLUSTER = 2


class Strategies:
    def __init__(self) -> None:
        self.stage = PlannedStrategy.NOT_BUILT
        self.script = ScriptStrategy.NONE
        self.planned: Strategy | None = None
        self.lock = threading.RLock()

    def note_made(self, reached: ScriptStrategy) -> bool:
        """Note that a strategy is being made, and return whether it is the script's."""
        if self.stage is PlannedStrategy.BUILDING:
            return False
        self.script = max(self.script, reached)
        return True


class RunningTest(NamedTuple):
    """A pytest test, or a shared fixture. Each worker may set a fixture up, so `turn` tells those times apart."""

    name: str
    turn: str


class Job:
    """The plan, and the state that several features share. A process has one; a test can make its own."""

    def __init__(self, plan: Handoff | None = None) -> None:
        self.plan = plan or Handoff([], {}, {})
        # The process that first adopted a plan. A fork of it has another id.
        self.armed_pid: int | None = None
        self.imports = ImportHooks()
        self.notices = Notices()
        # The UUIDs that CUDA_VISIBLE_DEVICES leaves, and those of TensorFlow's physical GPUs once it has looked.
        self.visible_gpus: list[str] = []
        self.tensorflow_gpus: list[str] | None = None
        self.strategies = Strategies()
        self.peers: Peers | None = None
        self.under_pytest = False
        self.test: RunningTest | None = None
        self._states: dict[type, object] = {}

    def state(self, kind: type[State]) -> State:
        """This job's one instance of `kind`, for state that a single feature keeps."""
        return cast(State, self._states[kind] if kind in self._states else self._states.setdefault(kind, kind()))

    def notice(self, text: str, topic: str = "", *, warning: bool = True) -> None:
        """Say something once for its topic. `--quiet` silences what is not a warning."""
        if warning or not self.plan.quiet:
            self.notices.say_once(text, topic or text)

    def fail(self, error: TflaunchError) -> NoReturn:
        """End the job with this error. After `configure()`, raise it instead."""
        if self.plan.raises:
            raise error
        self.notices.exit_with(error)

    def is_helper_process(self) -> bool:
        """Whether this is a fork or a pool's worker, as opposed to a program in its own right."""
        if self.armed_pid not in (None, os.getpid()):
            return True
        with open("/proc/self/cmdline", "rb") as command:
            return any(word.startswith(POOL_ARGUMENTS) for word in command.read().split(b"\0"))
