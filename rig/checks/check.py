"""The base class of a check."""

from rig.checks.finding_log import FindingLog, RawFinding
from rig.checks.ranks import RankState
from rig.store.events import Event
from rig.store.reader import Step
from rig.store.records import Plan


class Check:
    """One family. It is shown each step in turn, and keeps nothing that grows with their number."""

    family: str

    def __init__(self, plan: Plan, ranks: dict[int, RankState], log: FindingLog) -> None:
        self.plan, self.ranks, self.log = plan, ranks, log

    @property
    def ran_to_the_end(self) -> bool:
        return all(state.finished for state in self.ranks.values())

    def see(self, step: Step) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Judge what only the whole run shows."""

    def found(self, raw: RawFinding, rank: int, event: Event) -> RawFinding:
        """Add a finding that this event of this rank showed."""
        raw.ranks, raw.time = raw.ranks or [rank], event.time
        raw.step = None if self.ranks[rank].step is None else event.step
        return self.log.add(raw)

    def count(self, compared: int = 1) -> None:
        self.log.compared[self.family] += compared

    def skip(self, what: str, reason: str) -> None:
        self.log.skip(self.family, what, reason)
