"""Checks that a model does not go on training in eval mode after an evaluation."""

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep
from rig.store.events import Fed, Updating, Wrapping


class EvalModeCheck(JournalCheck):
    """Eval mode is intended if it is on from the start, and harmless in a model without dropout or batch statistics."""

    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sensitive: set[str] = set()  # parameters that some rank has trained with random numbers or statistics

    def see(self, step: PairedStep) -> Outputs:
        # A new model may reuse the names of an earlier one.
        self._sensitive.difference_update(name for _, each in step.of(Wrapping) for name in each.carried)
        self._sensitive.difference_update(p.name for _, each in step.of(Updating) for p in each.parameters if p.start)
        evaluating: list[tuple[int, Updating]] = []
        for rank, events in step.events.items():
            fed = [event for event in events if isinstance(event, Fed)]
            sensitive = any(each.random or each.batch_statistics for each in fed)
            for updating in (event for event in events if isinstance(event, Updating) and fed):
                if not sensitive and all(each.eval_mode for each in fed):
                    evaluating.append((rank, updating))
                elif sensitive and not any(each.eval_mode for each in fed):
                    self._sensitive.update(each.name for each in updating.parameters)
        for rank, updating in evaluating:
            if any(each.name in self._sensitive for each in updating.parameters):
                message = "The model trains in eval mode, without its usual dropout or batch statistics."
                yield self.at(rank, updating, RawFinding("step.eval-mode", message, where=updating.where))
