"""Is each gradient well formed, finite and fresh, and does one reach every trainable parameter?"""

from rig.checks.check import Check
from rig.checks.ledger import Draft, Ledger
from rig.checks.ranks import RankState
from rig.journal.events import Final, Gradient, InvalidSparse, Resized, TensorInfo, Updating
from rig.journal.reader import Step
from rig.journal.records import Plan
from rig.report.wording import listed, numbered


class GradientCheck(Check):
    family = "gradient"

    def __init__(self, plan: Plan, ranks: dict[int, RankState], ledger: Ledger) -> None:
        super().__init__(plan, ranks, ledger)
        self._ever_nonzero: dict[str, bool] = {}
        self._any_entries = False
        self._reached: dict[str, bool] = {}

    def see(self, step: Step) -> None:
        for rank, resized in step.of(Resized):
            message = (
                f"{resized.module or 'The code'} changed an activation from {list(resized.before)} to "
                f"{list(resized.after)} through .data. Autograd still expects {list(resized.before)}."
            )
            self.found(
                Draft("gradient.activation-resized", message, resized.module, where=resized.where), rank, resized
            )
        self._check_invariants(list(step.of(InvalidSparse)))
        for rank, updating in step.of(Updating):
            for parameter in updating.parameters:
                if parameter.gradient is not None:
                    self._check_gradient(rank, updating, parameter.name, parameter.gradient)
        for rank, final in step.of(Final):
            for each in final.parameters:
                tensor = self.ranks[rank].tensors.get(each.name)
                # A second model that no optimizer holds, such as a teacher, is not meant to be trained.
                if tensor and tensor.trainable and (each.optimized or "#" not in each.name):
                    self._reached[each.name] = self._reached.get(each.name, False) or each.reached

    def finish(self) -> None:
        if not all(state.finished for state in self.ranks.values()):
            return
        if not self._ever_nonzero:
            self.ledger.add(Draft("run.nothing-compared", "No optimizer applied a gradient."))
            return
        if self._any_entries and not any(self._ever_nonzero.values()):
            self.ledger.add(Draft("run.nothing-compared", "Every gradient was zero at every step."))
            self.ledger.spoilt.update(("gradient", "step"))
            return
        for name, reached in self._reached.items():
            if not reached:
                self.ledger.add(Draft("gradient.unreached", f"{name} is trainable, and never got a gradient.", name))
        for name, nonzero in self._ever_nonzero.items():
            if not nonzero:
                self.ledger.add(Draft("gradient.all-zero", f"The gradient of {name} was never other than zero.", name))

    def _check_invariants(self, invalid: list[tuple[int, InvalidSparse]]) -> None:
        """A tensor has no name as it is built, and no line when it is used: the finding gets both."""
        built = next((event for _, event in invalid if event.name is None), None)
        named = [(rank, event) for rank, event in invalid if event.name is not None]
        for rank, event in named or invalid:
            message = f"{event.name or 'A sparse tensor'} is invalid: {event.problem}."
            if built and built.problem != event.problem and named:
                message += f" Before that, {built.where} built an invalid tensor: {built.problem}."
            where = event.where or (built.where if built else None)
            self.found(Draft("gradient.invalid-sparse", message, event.name, where=where), rank, event)

    def _check_gradient(self, rank: int, updating: Updating, name: str, gradient: Gradient) -> None:
        self.count()
        self._ever_nonzero[name] = self._ever_nonzero.get(name, False) or gradient.peak != 0
        self._any_entries = self._any_entries or not gradient.empty
        drafts = []
        if gradient.mismatch:
            drafts.append(Draft("gradient.mismatch", f"The gradient of {name} has {gradient.mismatch}.", name))
        if gradient.peak is None:
            cause = self.ledger.first("gradient.non-finite", "step.non-finite")
            drafts.append(Draft("gradient.non-finite", f"The gradient of {name} is not finite.", name, cause=cause))
        if gradient.stale:
            message = f"The gradient of {name} still held the last update's when backward added to it."
            drafts.append(Draft("gradient.stale", message, name, cause=self.ledger.first("gradient.stale")))
        tensor = self.ranks[rank].tensors.get(name)
        if tensor and tensor.sparse_table and gradient.layout == "dense":
            drafts.append(turned_dense(tensor, self.ranks[rank]))
        for draft in drafts:
            draft.where = draft.where or updating.where
            self.found(draft, rank, updating)


def turned_dense(table: TensorInfo, state: RankState) -> Draft:
    """Why a table with `sparse=True` has a dense gradient."""
    if replicas := state.replicated and state.replicated.skipped_tables.get(table.name):
        message = f"{numbered('Replica', replicas)} did not use {table.name}, so DataParallel made its gradient dense."
        return Draft("gradient.sparse-unused", message, table.name, replicas, where=table.where, severity="warning")
    use = f"it is tied to {listed(table.aliases)}" if table.aliases else "it is also used outside its lookup"
    message = f"{table.name} has sparse=True and a dense gradient: {use}."
    return Draft("gradient.turned-dense", message, table.name, where=table.where)
