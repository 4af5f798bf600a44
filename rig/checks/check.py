"""The form of a check."""

from rig.checks.ledger import Draft, Ledger
from rig.checks.ranks import RankState
from rig.journal.events import Event
from rig.journal.reader import Step
from rig.journal.records import Plan


class Check:
    """One family. It is shown each step in turn, and keeps nothing that grows with their number."""

    family: str

    def __init__(self, plan: Plan, ranks: dict[int, RankState], ledger: Ledger) -> None:
        self.plan, self.ranks, self.ledger = plan, ranks, ledger

    @property
    def ran_to_the_end(self) -> bool:
        return all(state.finished for state in self.ranks.values())

    def see(self, step: Step) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Judge what only the whole run shows."""

    def found(self, draft: Draft, rank: int, event: Event) -> Draft:
        """Add a finding that this event of this rank showed."""
        draft.ranks, draft.time = draft.ranks or [rank], event.time
        draft.step = None if self.ranks[rank].step is None else event.step
        return self.ledger.add(draft)

    def count(self, compared: int = 1) -> None:
        self.ledger.compared[self.family] += compared

    def skip(self, what: str, reason: str) -> None:
        self.ledger.skip(self.family, what, reason)
