"""The base class of every check that the registry runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from rig.checks.copies import Copies
from rig.checks.findings import Output, RawFinding, Skip
from rig.checks.first_batches import FirstBatches
from rig.checks.passes import Passes
from rig.checks.positions import RankExit
from rig.checks.ranks import RankState
from rig.checks.steady.condition import Condition, Windows
from rig.checks.updates import FinalReadings, PairedStep
from rig.store.events import Event
from rig.store.run import StoredRun

Outputs = Iterator[Output]


@dataclass(frozen=True)
class Context:
    """The facts that all checks share. The evaluation keeps them up to date, and checks only read them."""

    run: StoredRun
    ranks: dict[int, RankState]
    copies: Copies = field(default_factory=Copies)
    finals: FinalReadings = field(default_factory=FinalReadings)
    first_batches: FirstBatches = field(default_factory=FirstBatches)
    passes: Passes = field(default_factory=Passes)
    exits: dict[int, RankExit] = field(default_factory=dict)  # empty until `finish`

    @property
    def finished(self) -> bool:
        """Whether every rank ran to its end."""
        return all(state.finished for state in self.ranks.values())

    @property
    def by_optimizer(self) -> bool:
        """Whether a torch optimizer has updated a model on any rank."""
        return any(state.by_optimizer for state in self.ranks.values())


class JournalCheck:
    """Sees each step in turn, and keeps no state that grows with the number of steps.

    It cannot read what other checks yield. Its codes are in `rig/report/catalogue/FAMILY.toml`. Its state must be
    plain data, which `state.Codec` can store.

    It does not see the steps of a long job that only repeat the one before (`steady/`). A check that reads values of
    `Templated` events, or counts them, must therefore say when that is safe, in `is_steady` and `conditions`.
    """

    family: str

    def __init__(self, context: Context) -> None:
        self.context, self.plan, self.ranks = context, context.run.plan, context.ranks

    @property
    def applies(self) -> bool:
        return True

    def start(self) -> Iterable[Output]:
        if self.plan.every > 1 and self.family != "run":
            yield Skip("the steps in between", f"one step in {self.plan.every} was checked")

    def see(self, step: PairedStep) -> Iterable[Output]:
        return ()

    def finish(self) -> Iterable[Output]:
        return ()

    def is_steady(self, step: PairedStep) -> bool:
        """Whether it can do without further steps like this one, which it has just seen."""
        return True

    def conditions(self, windows: Windows) -> Iterable[Condition]:
        """What such steps must also meet, beyond `Equalities`."""
        return ()

    def at(self, rank: int, event: Event, raw: RawFinding) -> RawFinding:
        """The finding, with the rank, step and time of the event that showed it."""
        step = None if self.ranks[rank].step is None else event.step
        return replace(raw, ranks=raw.ranks or [rank], step=step, time=event.time)
