"""Is each gradient well formed, finite and fresh, and does one reach every trainable parameter?"""

from collections.abc import Iterator
from dataclasses import dataclass

from rig.checks.check import Check
from rig.checks.finding_log import FindingLog, RawFinding
from rig.checks.overflow import NON_FINITE, Overflows
from rig.checks.ranks import RankState
from rig.report.model import Severity
from rig.report.wording import listed, numbered
from rig.store.events import BeforeUpdate, Final, Gradient, InvalidSparse, Resized, StillScaled, TensorInfo, Updating
from rig.store.reader import Step
from rig.store.records import Plan


@dataclass
class _Use:
    """What training did with a parameter, on any rank."""

    model: tuple[int, str, int | None]  # its generation, its names' prefix, and its index if it is alive
    reached: bool = False
    optimized: bool = False
    applied: bool = False


class GradientCheck(Check):
    family = "gradient"

    def __init__(self, plan: Plan, ranks: dict[int, RankState], log: FindingLog) -> None:
        super().__init__(plan, ranks, log)
        self._overflows = Overflows(log)
        self._ever_nonzero: dict[str, bool] = {}
        self._any_entries = False
        self._last: dict[tuple[int, str], tuple[int, str]] = {}  # by rank and name: the step and gradient last applied
        self._uses: dict[tuple[str, int], _Use] = {}  # by name and generation

    def see(self, step: Step) -> None:
        for rank, resized in step.of(Resized):
            message = (
                f"{resized.module or 'The code'} changed an activation from {list(resized.before)} to "
                f"{list(resized.after)} through .data. Autograd still expects {list(resized.before)}."
            )
            self.found(
                RawFinding("gradient.activation-resized", message, resized.module, where=resized.where), rank, resized
            )
        for rank, scaled in step.of(StillScaled):
            what = f"The gradient of {scaled.name} was" if scaled.name else "The gradients were"
            message = f"{what} {scaled.how} while GradScaler's factor of {scaled.scale:g} was still in."
            self.found(RawFinding("gradient.still-scaled", message, scaled.name, where=scaled.where), rank, scaled)
        self._check_invariants(list(step.of(InvalidSparse)))
        for rank, updating in step.of(Updating):
            for raw in self._check_update(rank, updating):
                raw.where = raw.where or updating.where
                self.found(raw, rank, updating)
        self._overflows.see(step)
        for rank, final in step.of(Final):
            self._note_uses(self.ranks[rank], final)

    def finish(self) -> None:
        self._overflows.finish()
        if not self.ran_to_the_end:
            return
        discarded = [
            (key[0], use) for key, use in self._uses.items() if use.reached and use.optimized and not use.applied
        ]
        updated = {use.model for use in self._uses.values() if use.applied}
        for name, use in discarded:
            message = f"Backward gave {name} gradients, and each was cleared before the optimizer could apply it."
            severity: Severity | None = None if use.model in updated else "error"
            first = self.log.first_error("gradient.discarded") if severity else None
            self.log.add(RawFinding("gradient.discarded", message, name, severity=severity, cause=first))
        if not self._ever_nonzero:
            if not discarded:
                self.log.add(
                    RawFinding("run.nothing-compared", "No optimizer applied a gradient that the rig could read.")
                )
        elif self._any_entries and not any(self._ever_nonzero.values()):
            self.log.add(RawFinding("run.nothing-compared", "Every gradient was zero at every checked step."))
            self.log.incomplete_families.update(("gradient", "step", "reduction"))
        else:
            self._warn_of_idle_parameters()

    def _warn_of_idle_parameters(self) -> None:
        explained = {raw.tensor for raw in self.log.find("gradient.sparse-unused", "step.replaced-parameter")}
        for (name, _), use in self._uses.items():
            if not use.reached and name not in explained:
                self.log.add(RawFinding("gradient.unreached", f"{name} is trainable, and never got a gradient.", name))
        for name, nonzero in self._ever_nonzero.items():
            if not nonzero and self.plan.every > 1:
                self.skip(
                    "gradients that are always zero", "some were zero at the checked steps, and may not be at others"
                )
            elif not nonzero and name not in explained:
                self.log.add(
                    RawFinding("gradient.all-zero", f"The gradient of {name} was never other than zero.", name)
                )

    def _note_uses(self, state: RankState, final: Final) -> None:
        """A model that no optimizer holds any part of, such as a teacher, is not meant to be trained."""
        models = {each.name: state.tensors[each.name].model for each in final.parameters if each.name in state.tensors}
        trained = {models.get(each.name) for each in final.parameters if each.optimized}
        for each in final.parameters:
            if each.trainable and models.get(each.name) in trained:
                prefix = each.name.partition(".")[0] if "#" in each.name else ""
                model = each.generation, prefix, models.get(each.name)
                use = self._uses.setdefault((each.name, each.generation), _Use(model))
                use.reached |= each.reached
                use.optimized |= each.optimized
                use.applied |= each.applied

    def _check_invariants(self, invalid: list[tuple[int, InvalidSparse]]) -> None:
        """A tensor has no name as it is built, and no line when it is used: the finding gets both."""
        built = next((event for _, event in invalid if event.name is None), None)
        named = [(rank, event) for rank, event in invalid if event.name is not None]
        for rank, event in named or invalid:
            message = f"{event.name or 'A sparse tensor'} is invalid: {event.problem}."
            if built and not event.problem.endswith(built.problem) and named:
                message += f" Before that, {built.where} built an invalid tensor: {built.problem}."
            where = event.where or (built.where if built else None)
            self.found(RawFinding("gradient.invalid-sparse", message, event.name, where=where), rank, event)

    def _check_update(self, rank: int, updating: Updating) -> Iterator[RawFinding]:
        """Lazy, since a finding may be the cause of the next."""
        yield from missed_by_ddp(updating.unfinished, self.ranks[rank])
        for parameter in updating.parameters:
            if parameter.gradient is not None:
                yield from self._check_gradient(rank, updating.step, parameter, parameter.gradient)

    def _check_gradient(
        self, rank: int, step: int, parameter: BeforeUpdate, gradient: Gradient
    ) -> Iterator[RawFinding]:
        self.count()
        name = parameter.name
        self._ever_nonzero[name] = self._ever_nonzero.get(name, False) or gradient.peak != 0
        self._any_entries = self._any_entries or not gradient.empty
        last_step, last = self._last.get((rank, name), (None, None))
        self._last[rank, name] = (step, gradient.fingerprint)
        repeated = parameter.again and gradient.peak != 0 and gradient.fingerprint == last
        if gradient.mismatch:
            yield RawFinding("gradient.mismatch", f"The gradient of {name} has {gradient.mismatch}.", name)
        if gradient.peak is None:
            cause = self.log.first(*NON_FINITE)
            yield RawFinding("gradient.non-finite", f"The gradient of {name} is not finite.", name, cause=cause)
        if repeated and last_step == step:
            yield RawFinding("step.updated-twice", f"One gradient of {name} was applied twice.", name)
        elif gradient.stale or repeated:
            how = (
                "was applied again as it was" if repeated else "still held the last update's when backward added to it"
            )
            yield RawFinding(
                "gradient.stale", f"The gradient of {name} {how}.", name, cause=self.log.first("gradient.stale")
            )
        tensor = self.ranks[rank].tensors.get(name)
        if tensor and tensor.sparse_table and gradient.layout == "dense":
            yield turned_dense(tensor, self.ranks[rank], zero=gradient.peak == 0)


def missed_by_ddp(names: list[str], state: RankState) -> Iterator[RawFinding]:
    """The parameters for whose gradients DDP waited in vain."""
    tables = [name for name in names if name in state.tensors and state.tensors[name].sparse_table]
    for name in tables:
        message = f"This rank did not use the sparse table {name}, and DDP cannot do without its gradient."
        yield RawFinding("gradient.sparse-unused", message, name)
    if dense := [name for name in names if name not in tables]:
        message = f"No gradient reached {listed(dense)}, so DDP never finished averaging that step's gradients."
        yield RawFinding("gradient.unreached", message, dense[0], severity="error", case="Under DDP")


def turned_dense(table: TensorInfo, state: RankState, zero: bool = False) -> RawFinding:
    """Why a table with `sparse=True` has a dense gradient."""
    replicas = state.replicated.skipped_tables.get(table.name, []) if state.replicated else []
    if replicas or (zero and state.replicated):
        why = f"{numbered('Replica', replicas)} did not use" if replicas else "The loss does not depend on"
        message = f"{why} {table.name}, so DataParallel made its gradient dense."
        return RawFinding(
            "gradient.sparse-unused", message, table.name, replicas, where=table.where, severity="warning"
        )
    use = f"it is tied to {listed(table.aliases)}" if table.aliases else "it is also used outside its lookup"
    message = f"{table.name} has sparse=True and a dense gradient: {use}."
    return RawFinding("gradient.turned-dense", message, table.name, where=table.where)
