"""Light mode reads a share of the rows at each update. Only readings of the same share can be compared."""

from collections import defaultdict
from collections.abc import Mapping

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Skip
from rig.checks.updates import PairedStep, Update
from rig.store.events import Reduced

UNEQUAL = Skip(
    "some updates, across ranks", "in light mode the ranks read different rows, as when only some have just restored"
)
_WHAT = "15 of every 16 rows of large tensors, at each step"
_REASON = "light mode reads one sixteenth in turn, and all in the first 16 updates and after a restore"


class ShareCheck(JournalCheck):
    """Says what share was read."""

    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._families: set[str] = set()

    @property
    def applies(self) -> bool:
        return self.plan.light

    def see(self, step: PairedStep) -> tuple[()]:
        if "step" not in self._families and any(each.before.share is not None for _, each in step.each_update()):
            self._families |= {"gradient", "step"}
        reductions = (each for _, event in step.of(Reduced) for each in event.gradients)
        if "reduction" not in self._families and any(each.share is not None for each in reductions):
            self._families.add("reduction")
        return ()

    def finish(self) -> Outputs:
        finals = (each for by_rank in self.context.finals.latest.values() for _, each in by_rank.values())
        all_read = self.context.finished and all(each.weights or each.rewritten for each in finals if each.optimized)
        for family in sorted(self._families):
            at_end = ". All weights were read at the end" * (family == "step" and all_read)
            yield Skip(_WHAT, _REASON + at_end, family, first=True)


def by_share(updates: Mapping[int, Update]) -> list[dict[int, Update]]:
    """The ranks that read the same rows."""
    groups: dict[int | None, dict[int, Update]] = defaultdict(dict)
    for rank, update in updates.items():
        groups[update.before.share][rank] = update
    return list(groups.values())
