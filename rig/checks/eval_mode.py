"""Checks that a model does not go on training in eval mode after an evaluation, and that eval mode ends its dropout."""

from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding, Skip
from rig.checks.updates import PairedStep
from rig.store.events import EvalDropout, Fed, Updating, Wrapping

_FEWEST_SAMPLES = 3  # of one input, for Monte Carlo dropout


class EvalModeCheck(JournalCheck):
    """Eval mode is intended if it is on from the start, and harmless in a model without dropout or batch statistics."""

    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sensitive: set[str] = set()  # parameters that some rank has trained with random numbers or statistics
        self._dropouts: dict[tuple[int, str | None], list[EvalDropout]] = {}  # by rank, and module or line

    def finish(self) -> Outputs:
        for (rank, _), seen in self._dropouts.items():
            first = seen[0]
            if first.inputs and sum((e.step, e.inputs) == (first.step, first.inputs) for e in seen) >= _FEWEST_SAMPLES:
                yield Skip("dropout in eval mode", "the model is sampled repeatedly on one input, so it may be meant")
                continue
            what = f"The module {first.module}" if first.module else "This call of dropout has no `training`, and"
            raw = RawFinding("step.dropout-in-eval", f"{what} drops values in eval mode.", where=first.where)
            yield self.at(rank, first, replace(raw, case="In a module of your own" if first.module else None))

    def see(self, step: PairedStep) -> Outputs:
        for rank, dropout in step.of(EvalDropout):
            self._dropouts.setdefault((rank, dropout.module or dropout.where), []).append(dropout)
        # A new model may reuse the names of an earlier one.
        self._sensitive.difference_update(name for _, each in step.of(Wrapping) for name in each.carried)
        self._sensitive.difference_update(p.name for _, each in step.of(Updating) for p in each.parameters if p.start)
        self._sensitive.difference_update(name for rank in step.resharded for name in self.ranks[rank].tensors)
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
