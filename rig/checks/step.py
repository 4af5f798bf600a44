"""Do the ranks make the same updates, and does each update do only what its optimizer promises?"""

from collections import defaultdict
from collections.abc import Iterator

from rig.checks.agreement import Agreement
from rig.checks.check import Check
from rig.checks.finding_log import FindingLog, RawFinding
from rig.checks.modes import Modes
from rig.checks.overflow import NON_FINITE
from rig.checks.ranks import RankState
from rig.checks.restores import Restores
from rig.checks.updates import Update, updates_of
from rig.report.wording import count, numbered
from rig.store.events import AfterUpdate, Final, FinalParameter, Updating, Wrapping
from rig.store.reader import Step
from rig.store.records import Plan

_Finals = dict[str, dict[int, tuple[Final, FinalParameter]]]  # by name and rank


class StepCheck(Check):
    family = "step"

    def __init__(self, plan: Plan, ranks: dict[int, RankState], log: FindingLog) -> None:
        super().__init__(plan, ranks, log)
        self._agreement, self._restores, self._modes = Agreement(self), Restores(), Modes()
        self._finals: _Finals = defaultdict(dict)
        self._optimized: set[tuple[str, int]] = set()  # by name and generation
        self._reached: dict[tuple[str, int], None] = {}
        self._in_ddp: set[tuple[int, str]] = set()  # by rank and name
        self._periods: dict[str, int] = {}  # of the tables that are swept
        self._never_finite: set[str] = set()
        self._raised: dict[str, tuple[int, Update]] = {}  # of each parameter, the first since one returned
        self._returned: set[str] = set()
        self._any_change: bool | None = None  # None: no update has shown either
        self._change_expected = False  # a gradient other than zero was applied at a rate other than zero

    def see(self, step: Step) -> None:
        updates = updates_of(step)
        self._restores.see(step)
        self._keep_finals(step)
        for by_rank in updates.values():
            for rank, made in by_rank.items():
                for update in made:
                    for raw in (*self._check_alone(rank, update), *self._restores.lost(rank, update)):
                        raw.where = raw.where or update.event.where
                        self.found(raw, rank, update.event)
        self._agreement.see(step, updates)
        for finding in self._modes.see(step):
            self.found(*finding)

    def _keep_finals(self, step: Step) -> None:
        """Keep the last reading of each parameter. One whose name goes to a new model in DDP is compared at once."""
        replaced: _Finals = defaultdict(dict)
        for rank, events in step.events.items():
            for event in events:
                if isinstance(event, Final):
                    for each in event.parameters:
                        _, earlier = self._finals[each.name].get(rank, (None, None))
                        if each.optimized:
                            self._optimized.add((each.name, each.generation))
                        if each.reached:
                            self._reached[each.name, each.generation] = None
                        if earlier is None or _supersedes(each, earlier):
                            if earlier and not each.anew:  # on some ranks the optimizer may have been freed since
                                each.state = each.state or earlier.state
                            self._finals[each.name][rank] = (event, each)
                elif isinstance(event, Updating):
                    self._in_ddp -= {(rank, each.name) for each in event.parameters if each.start is not None}
                elif isinstance(event, Wrapping) and event.ranks:
                    for name in event.carried:
                        if (rank, name) in self._in_ddp and rank in self._finals.get(name, ()):
                            replaced[name][rank] = self._finals[name].pop(rank)
                        self._in_ddp.add((rank, name))
        if replaced := {name: by_rank for name, by_rank in replaced.items() if len(by_rank) > 1}:
            self._check_finite(replaced)
            self._agreement.compare_finals(replaced)

    def finish(self) -> None:
        self._check_optimized()
        self._check_finite(self._finals)
        if self._change_expected and not self._any_change and self.ran_to_the_end:
            message = "No update changed any weight, though there were gradients and the learning rate was not zero."
            self.log.add(RawFinding("run.nothing-compared", message, case="If no weight changes"))
        elif self._any_change is False:
            self.skip("an update that changes a weight", "at each, the learning rate or the gradient was zero")
        self._check_returns()
        self._agreement.compare_finals(self._finals)
        if self.log.compared[self.family]:
            self._agreement.finish()
            self._note_unread()
        if self._periods:
            read = (each.weights or each.rewritten for name in self._periods for _, each in self._finals[name].values())
            at_end = ", and all at the end" if self.ran_to_the_end and all(read) else ""
            reason = f"in large tables each is read once in {count(max(self._periods.values()), 'update')}{at_end}"
            self.skip("rows without a gradient, at every step", reason)

    def _check_returns(self) -> None:
        """In a run that reached its end, a step that did not return raised an exception that the script caught."""
        if not self.ran_to_the_end or self.family in self.log.incomplete_families:
            return
        for name, (rank, update) in self._raised.items():
            if name in self._returned:
                message = f"A step of {update.event.optimizer} raised an exception, and no later step returned."
                self.found(RawFinding("run.ended-early", message, where=update.event.where), rank, update.event)
            else:
                message = f"Every step of {update.event.optimizer} raised an exception, so {name} was never updated."
                raw = RawFinding("step.not-optimized", message, name, where=update.event.where, severity="error")
                raw.case = "If the step raises"
                self.found(raw, rank, update.event)

    def _note_unread(self) -> None:
        """No update reads a frozen weight, so it is compared at the end or not at all."""
        for name, by_rank in self._finals.items():
            shared = any(len(self.ranks[rank].groups.get(name, ())) > 1 for rank in by_rank)
            if shared and any(not (each.weights or each.rewritten or each.optimized) for _, each in by_rank.values()):
                self.skip("weights that no optimizer holds", "some were freed after the last update")
                return

    def _check_alone(self, rank: int, update: Update) -> Iterator[RawFinding]:
        name, optimizer, after = update.before.name, update.event.optimizer, update.after
        if update.before.period > 1:
            self._periods[name] = update.before.period
        if update.before.replaced:
            yield RawFinding("step.replaced-parameter", f"{optimizer} holds an earlier {name} than the model's.", name)
        if not update.before.finite:  # minus infinity can be a mask
            self._never_finite.add(name)
            message = f"{name} holds NaN or infinity before its first update."
            yield RawFinding("step.non-finite", message, name, severity="warning", case="Before the first update")
        if after is None:
            if not update.before.replaced:
                self._raised.setdefault(name, (rank, update))
            return
        self._returned.add(name)
        if self._raised.pop(name, None):
            self.skip("some updates", "the optimizer's step raised an exception, and the script went on")
        self._note_change(update, after)
        self.count()
        if not after.finite and name not in self._never_finite:
            tensor = self.ranks[rank].tensors.get(name)
            half = tensor is not None and tensor.dtype == "float16" and "eps" in update.settings
            message = f"{name} is not finite after {optimizer}'s step."
            yield RawFinding(
                "step.non-finite", message, name, case="In fp16" if half else None, cause=self._first_overflow()
            )
        if after.strayed:
            message = (
                f"{optimizer} changed rows of {name} that had no gradient, first {numbered('row', after.strayed)}."
            )
            yield RawFinding("step.untouched-rows", message, name, severity="warning" if update.hooked else None)

    def _note_change(self, update: Update, after: AfterUpdate) -> None:
        before = update.before
        if before.period == 1 or after.touched:
            changed = after.weights != before.swept if before.period == 1 else after.touched != before.touched
            self._any_change = self._any_change or changed
            has_rate = update.settings.get("lr", "0") != "0"
            self._change_expected |= has_rate and bool(before.gradient and before.gradient.peak)

    def _first_overflow(self) -> RawFinding | None:
        return self.log.first_error(*NON_FINITE)

    def _check_optimized(self) -> None:
        replaced = {raw.tensor: raw for raw in self.log.find("step.replaced-parameter")}
        for name, generation in self._reached:
            if self._optimized and (name, generation) not in self._optimized:
                message = f"{name} gets gradients, and no optimizer updates it."
                self.log.add(RawFinding("step.not-optimized", message, name, cause=replaced.get(name)))

    def _check_finite(self, finals: _Finals) -> None:
        for name, by_rank in finals.items():
            for rank, (event, final) in by_rank.items():
                if not final.finite and name not in self._never_finite:
                    raw = RawFinding("step.non-finite", f"At the end of training, {name} is not finite.", name)
                    raw.cause = self._first_overflow()
                    if not final.optimized and not final.rewritten:
                        raw.severity = "warning"  # minus infinity can be a mask that was there from the start
                    self.found(raw, rank, event)


def _supersedes(later: FinalParameter, earlier: FinalParameter) -> bool:
    """A reading of the trained weights outranks one after a write, unless training went on after that write."""
    if later.anew or later.weights:
        return True
    trained_on = later.gradient_pending and not earlier.gradient_pending
    return bool(later.rewritten) and (not earlier.weights or trained_on or not later.finite)
