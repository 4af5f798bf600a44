"""Checks that each feature reaches its own table in a sharded collection, and each result its own columns."""

from rig.checks.check import JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep
from rig.report.wording import listed
from rig.store.events import ColumnsReordered, KeysReordered


class FeatureCheck(JournalCheck):
    family = "data"

    def see(self, step: PairedStep) -> Outputs:
        for rank, moved in step.of(KeysReordered):
            message = (
                f"{moved.name} was looked up with the ids of {moved.key}, not {moved.feature}: "
                "this batch has its keys in another order than the first one."
            )
            yield self.at(rank, moved, RawFinding("data.keys-reordered", message, moved.name, where=moved.where))
        for rank, output in step.of(ColumnsReordered):
            message = (
                f"The script takes the output of {output.name} by position. Its columns are {listed(output.keys)} "
                f"under this plan, and {listed(output.declared)} in one process."
            )
            yield self.at(rank, output, RawFinding("data.columns-reordered", message, output.name, where=output.where))
