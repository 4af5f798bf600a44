"""Checks that a graph over the rows of two tables has edges for both."""

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep
from rig.report.wording import listed
from rig.store.events import Linked


class AdjacencyCheck(JournalCheck):
    """The edges may be divided among several matrices, or among the ranks."""

    family = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._widest: dict[tuple[str, ...], tuple[int, Linked]] = {}  # by the tables, with a rank

    def see(self, step: PairedStep) -> tuple[()]:
        for rank, linked in step.of(Linked):
            if (key := tuple(linked.tables)) not in self._widest or linked.last > self._widest[key][1].last:
                self._widest[key] = rank, linked
        return ()

    def finish(self) -> Outputs:
        for tables, (rank, linked) in self._widest.items():
            first, second = linked.tables.values()
            # Ids without their offset end where the larger table does.
            if min(first, second) > 1 and (0 < linked.last < first or linked.last == second - 1):
                message = (
                    f"{linked.name} has a node for each row of {listed(tables)}, {sum(linked.tables.values()):,} in "
                    f"all, and no edge reaches beyond node {linked.last:,}."
                )
                yield self.at(rank, linked, RawFinding("data.unlinked-table", message, linked.name))
