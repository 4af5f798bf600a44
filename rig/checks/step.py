"""Checks that each update does what its optimizer promises, and that every trained parameter gets one."""

from collections.abc import Iterator
from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.updates import Finals, PairedStep, Update
from rig.report.wording import numbered
from rig.store.events import MANUAL, AfterUpdate, Final, Unchecked

_LEAST_DESCENT = 0.1


class StepCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._optimized: dict[tuple[str, int], set[int]] = {}  # the ranks, by name and generation
        self._reached: dict[tuple[str, int], set[int]] = {}
        self._never_finite: set[str] = set()
        self._raised: dict[str, tuple[int, Update]] = {}  # each parameter's first failed update since its last good one
        self._returned: set[str] = set()
        self._hooks_failed = False
        self._descent: dict[str, tuple[float, int]] = {}  # of the updates by the script: their sum, and their number
        self._any_change: bool | None = None  # None: no update has shown whether weights change
        self._change_expected = False  # a non-zero gradient was applied with a non-zero learning rate

    def see(self, step: PairedStep) -> Outputs:
        self._hooks_failed |= any(e.family == "step" and (e.rig_failed or e.whole) for _, e in step.of(Unchecked))
        for rank, final in step.of(Final):
            for each in final.parameters:
                for ranks in [self._optimized] * each.optimized + [self._reached] * each.reached:
                    ranks.setdefault((each.name, each.generation), set()).add(rank)
        yield from self._check_finite(self.context.finals.replaced)
        for rank, update in step.each_update():
            for raw in self._check_update(update, rank):
                yield self.at(rank, update.event, replace(raw, where=update.event.where))
            if update.after is not None:
                yield Count()
                self._returned.add(update.before.name)
                if update.event.optimizer == MANUAL and update.after.descent is not None:
                    total, updates = self._descent.get(update.before.name, (0.0, 0))
                    self._descent[update.before.name] = total + update.after.descent, updates + 1
                self._note_change(update, update.after)
                if self._raised.pop(update.before.name, None):
                    yield Skip("some updates", "the optimizer's step raised an exception, and the script went on")
            elif not update.before.replaced:
                self._raised.setdefault(update.before.name, (rank, update))

    def is_steady(self, step: PairedStep) -> bool:
        """`Updates` does not follow whether a large table changes."""
        return bool(self._any_change) or not any(each.after and each.after.touched for _, each in step.each_update())

    def finish(self) -> Outputs:
        for (name, generation), reached in self._reached.items():
            if self._optimized and (name, generation) not in self._optimized:
                yield RawFinding("step.not-optimized", f"{name} gets gradients, and no optimizer updates it.", name)
            elif self._optimized and (idle := self._idle_parts(name, reached, self._optimized[name, generation])):
                message = (
                    f"{name} on {numbered('rank', idle)} is no copy of another rank's, and no optimizer updates it."
                )
                yield RawFinding("step.not-optimized", message, name, idle)
        for name, (total, updates) in self._descent.items() if self.context.by_optimizer else ():
            if total < _LEAST_DESCENT * updates:  # as when the script only normalises it, or clears its padding row
                message = (
                    f"{name} gets gradients, and no optimizer updates it. The script's own changes do not follow them."
                )
                yield RawFinding("step.not-optimized", message, name)
        yield from self._check_finite(self.context.finals.latest)
        if self._change_expected and not self._any_change and self.context.finished:
            message = "No update changed any weight, though there were gradients and the learning rate was not zero."
            yield RawFinding("run.nothing-compared", message, case="If no weight changes")
        elif self._any_change is False:
            yield Skip("an update that changes a weight", "the learning rate or the gradient was always zero")
        if self.context.finished and not self._hooks_failed:
            yield from self._caught_exceptions()

    def _idle_parts(self, name: str, reached: set[int], optimized: set[int]) -> list[int]:
        """One rank may update a copy for the others, but not their shards or their pipeline stages."""
        copies = self.context.copies
        return [
            rank
            for rank in sorted(reached - optimized)
            if any(optimized.intersection(each.ranks) for each in copies.regions(name, rank))
            or (self.ranks[rank].stages_of(name) and optimized.intersection(copies.pipeline(rank)))
        ]

    def _caught_exceptions(self) -> Outputs:
        """If the run finished, an optimizer step that did not return raised an exception that the script caught."""
        for name, (rank, update) in self._raised.items():
            optimizer, where = update.event.optimizer, update.event.where
            if name in self._returned:
                message = f"A step of {optimizer} raised an exception, and no later step returned."
                raw = RawFinding("run.ended-early", message)
            else:
                message = f"Every step of {optimizer} raised an exception, so {name} was never updated."
                raw = RawFinding("step.not-optimized", message, name, severity="error", case="If the step raises")
            yield self.at(rank, update.event, replace(raw, where=where, independent=True))

    def _check_update(self, update: Update, rank: int) -> Iterator[RawFinding]:
        name, optimizer, after = update.before.name, update.event.optimizer, update.after
        if update.before.replaced:
            yield RawFinding(
                "step.replaced-parameter", f"{optimizer} holds a {name} that the model has replaced.", name
            )
        if not update.before.finite:  # minus infinity can be a mask
            self._never_finite.add(name)
            message, case = f"{name} holds NaN or infinity before its first update.", "Before the first update"
            yield RawFinding("step.non-finite", message, name, severity="warning", case=case, independent=True)
        if after and not after.finite and name not in self._never_finite:
            tensor = self.ranks[rank].tensors.get(name)
            half = tensor is not None and tensor.dtype == "float16" and "eps" in update.settings
            message = f"{name} is not finite after {optimizer}'s step."
            yield RawFinding("step.non-finite", message, name, case="In fp16" if half else None)
        if after and (rows := after.strayed):
            message = f"{optimizer} changed rows of {name} that had no gradient, first {numbered('row', rows)}."
            yield RawFinding("step.untouched-rows", message, name, severity="warning" if update.hooked else None)

    def _note_change(self, update: Update, after: AfterUpdate) -> None:
        before = update.before
        if before.period == 1 or after.touched:
            changed = after.weights != before.swept if before.period == 1 else after.touched != before.touched
            self._any_change = self._any_change or changed
            has_rate = update.settings.get("lr", "0") != "0"
            self._change_expected |= has_rate and bool(before.gradient and before.gradient.peak)

    def _check_finite(self, finals: Finals) -> Outputs:
        for name, by_rank in finals.items():
            for rank, (event, final) in by_rank.items():
                if not final.finite and name not in self._never_finite:
                    message = f"At the end of training, {name} is not finite."
                    mask = not final.optimized and not final.rewritten  # minus infinity may have been there all along
                    raw = RawFinding("step.non-finite", message, name, severity="warning" if mask else None)
                    yield self.at(rank, event, raw)
