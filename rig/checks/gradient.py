"""Checks that each gradient is well formed, finite and fresh, and that every trainable parameter gets one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, Inconclusive, RawFinding, Skip
from rig.checks.ranks import RankState, in_stages
from rig.checks.updates import PairedStep
from rig.report.wording import listed, numbered
from rig.store import events
from rig.store.events import LASTING_STEPS, MANUAL, BeforeUpdate, Event, Final, Gradient, TensorInfo, Updating
from rig.store.steps import Step


@dataclass
class _Use:
    """What training did with a parameter, on any rank."""

    model: tuple[int, str, int | None]  # its generation, its names' prefix, and its index if it is alive
    reached: bool = False
    optimized: bool = False
    applied: bool = False
    applied_to_the_end: bool = False
    unapplied_since: int | None = None  # the first step from which some rank applied its gradients no more
    cleared: bool = False


class GradientCheck(JournalCheck):
    family = "gradient"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._ever_nonzero: dict[tuple[str, tuple[int, ...]], bool] = {}  # by name and pipeline stages
        self._any_entries = False
        self._last: dict[tuple[int, str], tuple[int, str]] = {}  # by rank and name: the step and gradient last applied
        self._cleared: dict[tuple[int, str], range] = {}  # the latest steps in a row in which it was cleared
        self._uses: dict[tuple[str, int, tuple[int, ...]], _Use] = {}  # by name, generation and pipeline stages
        self._explained: set[str | None] = set()  # parameters that lack gradients for a known reason

    def see(self, step: PairedStep) -> Outputs:
        for rank, event, raw in malformed(step):
            yield self.at(rank, event, raw)
        for rank, scaled in step.of(events.StillScaled):
            what = f"The gradient of {scaled.name} was" if scaled.name else "The gradients were"
            how, case = ("applied in backward", "If fused") if scaled.how == "fused" else (scaled.how, None)
            message = f"{what} {how} while still scaled by GradScaler's factor of {scaled.scale:g}."
            raw = RawFinding("gradient.still-scaled", message, scaled.name, where=scaled.where, case=case)
            yield self.at(rank, scaled, raw)
        for rank, uncleared in step.of(events.Uncleared):
            message = f"zero_grad() left a gradient of {uncleared.name} that FSDP had not reduced, for a later update."
            raw = RawFinding("gradient.stale", message, uncleared.name, where=uncleared.where, case="With FSDP2")
            yield self.at(rank, uncleared, replace(raw, severity="warning", subject="zero_grad"))
        for rank, updating in step.of(Updating):
            yield Count(sum(each.gradient is not None for each in updating.parameters))
            self._explained.update(each.name for each in updating.parameters if each.replaced)
            for raw in self._check_update(rank, updating):
                if raw.code == "gradient.stale" and updating.optimizer == MANUAL and self.context.by_optimizer:
                    continue  # an average of the weights changes without its gradient
                if raw.code == "gradient.sparse-unused":
                    self._explained.add(raw.tensor)
                yield self.at(rank, updating, replace(raw, where=raw.where or updating.where))
        for rank, final in step.of(Final):
            self._note_uses(rank, final)

    def finish(self) -> Outputs:
        if not self.context.finished:
            return
        discarded = [(k[0], use) for k, use in self._uses.items() if use.reached and use.optimized and not use.applied]
        updated = {use.model for use in self._uses.values() if use.applied}
        for name, use in discarded:
            message = f"Backward gave {name} gradients, and each was cleared before the optimizer could apply it."
            mild = use.model in updated
            yield RawFinding("gradient.discarded", message, name, severity=None if mild else "error", independent=mild)
        yield from self._no_longer_applied()
        if not self._ever_nonzero:
            if not discarded:
                yield RawFinding("run.nothing-compared", "No update applied a gradient that the rig could read.")
        elif self._any_entries and not any(self._ever_nonzero.values()):
            yield RawFinding("run.nothing-compared", "Every gradient was zero at every checked step.")
            yield from map(Inconclusive, ("gradient", "step", "reduction"))
        else:
            yield from self._idle_parameters()

    def _no_longer_applied(self) -> Outputs:
        """A whole model that leaves its optimizer may have become a teacher."""
        trained = {use.model for use in self._uses.values() if use.applied_to_the_end}
        firsts: dict[str, RawFinding] = {}  # by code
        for (name, _, _), use in self._uses.items():
            if use.unapplied_since is None or use.applied_to_the_end:
                continue
            if use.cleared or use.model in trained:
                why = "each was cleared before the optimizer's step" if use.cleared else "no optimizer updated it"
                message = f"From here to the end, backward gave {name} gradients, and {why}."
                code = "gradient.discarded" if use.cleared else "step.not-optimized"
                raw = RawFinding(
                    code, message, name, step=use.unapplied_since, severity="warning", cause=firsts.get(code)
                )
                firsts.setdefault(code, raw)
                yield raw

    def _idle_parameters(self) -> Outputs:
        staged = {name for name, _, stages in self._uses if stages}  # a rank may keep the layers of other stages
        for (name, _, stages), use in self._uses.items():
            if not use.reached and name not in self._explained and (stages or name not in staged):
                message = f"{in_stages(name, stages)} is trainable, and never got a gradient."
                yield RawFinding("gradient.unreached", message, name)
        for name, stages in (key for key, nonzero in self._ever_nonzero.items() if not nonzero):
            if self.plan.every > 1:
                reason = "some were zero at the checked steps, and may not be at others"
                yield Skip("gradients that are always zero", reason)
            elif name not in self._explained:
                message = f"The gradient of {in_stages(name, stages)} was zero at every step."
                yield RawFinding("gradient.all-zero", message, name)

    def _note_uses(self, rank: int, final: Final) -> None:
        """A model with no parameter in any optimizer, such as a teacher, is not meant to be trained."""
        state = self.ranks[rank]
        models = {each.name: state.tensors[each.name].model for each in final.parameters if each.name in state.tensors}
        trained = {models.get(each.name) for each in final.parameters if each.optimized}
        for each in final.parameters:
            # An unused attribute is no part of training. Lightning keeps a copy of the model among its hyperparameters.
            spare = each.name in state.tensors and state.tensors[each.name].role == "attribute" and not each.optimized
            if each.trainable and models.get(each.name) in trained and not spare:
                prefix = each.name.partition(".")[0] if "#" in each.name else ""
                model = each.generation, prefix, models.get(each.name)
                use = self._uses.setdefault((each.name, each.generation, state.stages_of(each.name)), _Use(model))
                use.reached |= each.reached
                use.optimized |= each.optimized
                since, cleared = each.unapplied_since, self._cleared.get((rank, each.name), range(0))
                applied = each.applied and (not cleared or (rank, each.name) in self._last)
                if since is None and len(cleared) >= LASTING_STEPS:
                    since, use.cleared = cleared[0], True
                if applied and since is not None:
                    use.unapplied_since = since if use.unapplied_since is None else min(use.unapplied_since, since)
                use.applied |= applied
                use.applied_to_the_end |= applied and since is None
                use.cleared |= each.cleared

    def _check_update(self, rank: int, updating: Updating) -> Iterator[RawFinding]:
        yield from missed_by_ddp(updating.unfinished, self.ranks[rank])
        for parameter in updating.parameters:
            if parameter.gradient is not None:
                yield from self._check_gradient(rank, updating.step, parameter, parameter.gradient)

    def _check_gradient(self, rank: int, step: int, before: BeforeUpdate, gradient: Gradient) -> Iterator[RawFinding]:
        name = before.name
        if gradient.cleared and self.plan.every == 1:  # or else it may be applied at the steps between
            self._cleared[rank, name] = range(self._cleared.get((rank, name), [step])[0], step + 1)
            return
        self._cleared.pop((rank, name), None)
        key = name, self.ranks[rank].stages_of(name)
        nonzero = gradient.peak != 0 or gradient.nonzero_elsewhere
        self._ever_nonzero[key] = self._ever_nonzero.get(key, False) or nonzero
        self._any_entries = self._any_entries or not gradient.empty
        last_step, last = self._last.get((rank, name), (None, None))
        self._last[rank, name] = (step, gradient.fingerprint)
        repeated = before.again and gradient.peak != 0 and gradient.fingerprint == last
        repeated = repeated if gradient.repeated is None else gradient.repeated
        if gradient.peak is None:
            yield RawFinding("gradient.non-finite", f"The gradient of {name} is not finite.", name)
        if repeated and last_step == step:
            yield RawFinding("step.updated-twice", f"One gradient of {name} was applied twice.", name)
        elif repeated:
            yield RawFinding("gradient.stale", f"The gradient of {name} was applied again, unchanged.", name)
        elif gradient.stale:
            message = f"The gradient of {name} was not cleared after the last update, and backward added to it."
            yield RawFinding("gradient.stale", message, name)
        tensor = self.ranks[rank].tensors.get(name)
        if tensor and tensor.sparse_table and gradient.layout == "dense":
            yield turned_dense(tensor, self.ranks[rank], zero=not nonzero)


def malformed(step: Step) -> Iterator[tuple[int, Event, RawFinding]]:
    """Malformed tensors, each with its rank and event. torch may crash on one later."""
    for rank, resized in step.of(events.Resized):
        message = (
            f"{resized.module or 'The code'} changed an activation from {list(resized.before)} to "
            f"{list(resized.after)} through .data. Autograd still expects {list(resized.before)}."
        )
        yield rank, resized, RawFinding("gradient.activation-resized", message, resized.module, where=resized.where)
    # A sparse tensor has no name when it is built, and no source line when it is used. The finding gets both.
    invalid = list(step.of(events.InvalidSparse))
    built = next((event for _, event in invalid if event.name is None), None)
    named = [(rank, event) for rank, event in invalid if event.name is not None]
    for rank, event in named or invalid:
        message = f"{event.name or 'A sparse tensor'} is invalid: {event.problem}."
        if built and not event.problem.endswith(built.problem) and named:
            message += f" Before that, {built.where} built an invalid tensor: {built.problem}."
        where = event.where or (built.where if built else None)
        yield rank, event, RawFinding("gradient.invalid-sparse", message, event.name, where=where)
    for rank, updating in step.of(Updating):
        for each in updating.parameters:
            if each.gradient and each.gradient.mismatch:
                message = f"The gradient of {each.name} has {each.gradient.mismatch}."
                yield rank, updating, RawFinding("gradient.mismatch", message, each.name, where=updating.where)
    for rank, bad in step.of(events.OutOfRange):
        message = f"The id {bad.id} is outside {bad.name}, whose rows are 0 to {bad.rows - 1}."
        yield rank, bad, RawFinding("gradient.id-out-of-range", message, bad.name, where=bad.where)


def missed_by_ddp(names: list[str], state: RankState) -> Iterator[RawFinding]:
    """The parameters whose gradients DDP waited for and did not get."""
    tables = [name for name in names if name in state.tensors and state.tensors[name].sparse_table]
    for name in tables:
        message = f"This rank did not use the sparse table {name}, and DDP needs its gradient."
        yield RawFinding("gradient.sparse-unused", message, name)
    if dense := [name for name in names if name not in tables]:
        message = f"No gradient reached {listed(dense)}, so DDP never finished averaging that step's gradients."
        yield RawFinding("gradient.unreached", message, dense[0], severity="error", case="Under DDP")


def turned_dense(table: TensorInfo, state: RankState, zero: bool = False) -> RawFinding:
    """Why a table with `sparse=True` has a dense gradient."""
    name, replicas = table.name, state.replicated.skipped_tables.get(table.name, []) if state.replicated else []
    if replicas or (zero and state.replicated):
        why = f"{numbered('Replica', replicas)} did not use" if replicas else "The loss does not depend on"
        message = f"{why} {name}, so DataParallel made its gradient dense."
        return RawFinding("gradient.sparse-unused", message, name, replicas, where=table.where, severity="warning")
    use = f"it is tied to {listed(table.aliases)}" if table.aliases else "it is also used outside its lookup"
    message = f"{name} has sparse=True and a dense gradient: {use}."
    return RawFinding("gradient.turned-dense", message, name, where=table.where)
