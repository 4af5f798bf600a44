"""Checks that tied weights stay tied, and that a padding row adds nothing to the loss."""

from rig.checks.check import JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep
from rig.store.events import PaddingUsed, Untied


class TableCheck(JournalCheck):
    family = "step"

    def see(self, step: PairedStep) -> Outputs:
        for rank, untied in step.of(Untied):
            message = f"{untied.name} was tied to {untied.other}, and they now train as two parameters."
            raw = RawFinding("step.untied", message, untied.name, where=untied.where)
            yield self.at(rank, untied, raw.as_error(not untied.assigned))
        for rank, padding in step.of(PaddingUsed):
            table = self.ranks[rank].tensors.get(padding.name)
            message = f"The padding row {padding.row} of {padding.name} is not zero, and the loss depends on it."
            raw = RawFinding("step.padding-not-zero", message, padding.name, where=table.where if table else None)
            yield self.at(rank, padding, raw)
