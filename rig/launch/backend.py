"""What one kind of run must provide to `execute`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from rig.checks.registry import Checks
from rig.errors import CannotStart, UsageError
from rig.launch import interrupts
from rig.launch.outside import LaunchInfo
from rig.launch.processes import POLL_SECONDS, Process, Rank
from rig.report.model import Report
from rig.store.folder import RankFolder, RunFolder
from rig.store.records import Plan
from rig.store.run import StoredRun

Announce = Callable[[Report], None]


class Backend(ABC):
    poll_seconds = POLL_SECONDS
    problem: UsageError | CannotStart | None = None
    """Why this process cannot start its ranks."""
    check_modules: Sequence[str] = ()
    """What `checks` was loaded from."""
    fail_fast = False

    # These apply under an outside launch.
    shared_settings = ""
    """One setting a line. They must be the same in every process."""
    out_differs = False
    """Whether `out` may differ between the processes. Rank 0's then counts."""
    peer_timeout: float | None = None
    """If set, no running rank is stopped because another supervisor is silent: it may only have a stalled mount.
    This many seconds of silence are allowed once this process's rank has ended."""

    def __init__(
        self, plan: Plan, out: str | Path | None, checks: Checks, launch: LaunchInfo | None, announce: Announce
    ) -> None:
        """`launch` is the torchrun or srun that started this process. Only one of its processes calls `announce`."""
        self.plan = replace(plan, own_checks=checks.own, ranks=launch.ranks if launch else plan.ranks)
        self.out, self.folder = out, RunFolder.at(out, plan.name)
        self.checks, self.launch, self.announce = checks, launch, announce

    @abstractmethod
    def start(self, run: StoredRun, rank: int, folder: RankFolder, spool: Path | None) -> Process:
        """Start one rank. If the plan has no ranks, start the process that will start them.

        `spool` is for `RankSpec.spool`.
        """

    def on_claim(self, folder: RunFolder) -> None:  # noqa: B027
        """Store more files beside the plan."""

    def on_rank(self, rank: Rank) -> None:  # noqa: B027
        """Called when a script has started a rank of its own."""

    def monitor(self) -> None:  # noqa: B027
        """Called at each poll, in the process that judges."""

    def is_interrupted(self) -> bool:
        return interrupts.have_arrived()

    def heartbeats(self) -> int:
        """A count that rises with the progress that no journal shows."""
        return 0

    def changes(self) -> int:
        """A count that rises when a script has started or ended a rank of its own."""
        return 0

    def has_reached_limit(self) -> bool:
        """Whether a rank of this process has made the steps of `max_steps`."""
        return False

    def close(self) -> str:
        """The ranks have ended. Returns why one could not store its events, or "". It may be called twice."""
        return ""
