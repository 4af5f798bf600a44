"""Records an update: the gradients and weights that go in, and the weights and state that come out."""

import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any

from msgspec import Struct
from torch import Tensor, optim
from torch.optim import Optimizer

from rig.hooks import frames
from rig.hooks.adapters.zero import holder_of, owner_of
from rig.hooks.final_weights import FinalWeights
from rig.hooks.meter import Read
from rig.hooks.model_tensors import is_readable, may_be_sharded
from rig.hooks.models import Models
from rig.hooks.readings import EVERY_ROW, Rows, journal_violation, mismatch, misplaced_state, read_state, setting
from rig.hooks.recorder import Recorder
from rig.hooks.reductions import ReductionHooks
from rig.sparse.layouts import is_sparse, layout_name, parts
from rig.store.events import AfterUpdate, BeforeUpdate, Event, Gradient, InvalidSparse, Overflowed, Updated, Updating


class Entry(Struct):
    """One of an optimizer's parameters."""

    name: str
    group: int
    parameter: Tensor
    replaced: bool
    rows: Rows = EVERY_ROW
    before: Tensor | None = None  # a copy of the swept rows, if the optimizer promises to leave untouched ones alone


class UpdateReader:
    def __init__(self, recorder: Recorder, models: Models, reductions: ReductionHooks, finals: FinalWeights) -> None:
        self._recorder, self._meter, self._models = recorder, recorder.meter, models
        self._reductions, self.finals = reductions, finals
        self._open: weakref.WeakKeyDictionary[Optimizer, list[Entry]] = weakref.WeakKeyDictionary()

    def before(self, optimizer: Optimizer, entries: list[Entry]) -> None:
        recorder = self._recorder
        readable = [entry for entry in entries if not entry.replaced and self._is_supported(entry)]
        self._open[optimizer] = readable
        if recorder.sampled:
            self._reductions.before_update({entry.name: entry.parameter for entry in readable})
            event = Updating(
                optimizer=type(optimizer).__name__,
                groups=[self._settings(optimizer, group) for group in optimizer.param_groups],
                parameters=[BeforeUpdate(name=e.name, group=e.group, replaced=True) for e in entries if e.replaced],
                reductions=recorder.reductions,
                unfinished=self._reductions.unfinished(),
                in_join=recorder.joining,
                custom=not type(optimizer).step.__module__.startswith("torch."),
                no_sync=recorder.no_sync,
                where=frames.caller(),
            )
            reads = chain.from_iterable(self._read_before(optimizer, entry, event) for entry in readable)
            recorder.emit(self._unless_skipped(optimizer, self._meter.fill(event, reads), Overflowed()))
        for entry in readable:
            self._models.history[entry.name].note_update(entry.parameter.grad is not None)

    def after(self, optimizer: Optimizer) -> None:
        if (entries := self._open.pop(optimizer, None)) is None:
            return
        meter, whole = self._meter, {}
        if self._recorder.sampled:
            hooked = bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            event = Updated(parameters=[], hooked=hooked)
            reads = chain.from_iterable(self._read_after(optimizer, entry, event) for entry in entries)
            filled = meter.fill(event, reads)
            self._recorder.emit(self._unless_skipped(optimizer, filled, None))
            whole = {e.name: meter.derive(_weights, filled, i) for i, e in enumerate(entries) if e.rows.window is None}
        self.finals.note(optimizer, {entry.name: entry.parameter for entry in entries}, whole)

    def _is_supported(self, entry: Entry) -> bool:
        history = self._models.history[entry.name]
        weights = history.local(entry.parameter)
        if is_readable(weights) if history.shard else not may_be_sharded(weights):
            return True
        what = "flattened" if is_readable(weights) else type(weights).__name__
        self._recorder.unchecked(("step", "gradient", "reduction"), f"{what} parameters", "the rig cannot read them")
        return False

    def _unless_skipped(self, optimizer: Optimizer, event: Event, instead: Event | None) -> Event | None:
        """GradScaler calls a fused optimizer even when it must skip the update, and tells it so by `found_inf`."""
        if not isinstance(found_inf := getattr(optimizer, "found_inf", None), Tensor):
            return event
        return self._meter.derive(lambda skipped: instead if skipped else event, self._meter.read(found_inf.sum()))

    def _settings(self, optimizer: Optimizer, group: dict[str, Any]) -> dict[str, str]:
        """What the optimizer reads. Other keys, such as a scheduler's `initial_lr`, may differ and do no harm."""
        defaults = holder_of(optimizer).defaults
        return {str(key): setting(value, self._meter) for key, value in group.items() if key in defaults}

    def _read_before(self, optimizer: Optimizer, entry: Entry, event: Updating) -> Iterator[Read]:
        meter, history = self._meter, self._models.history[entry.name]
        parameter, gradient = history.local(entry.parameter), history.local_gradient(entry.parameter)
        state = history.local_state(holder_of(optimizer).state.get(entry.parameter, {}))
        record = BeforeUpdate(
            name=entry.name,
            group=entry.group,
            misplaced_state=misplaced_state(state, parameter),
            again=history.applied and not history.added_to,
            fresh=not state or (isinstance(holder_of(optimizer), optim.Adagrad) and _is_zero(state.get("step"))),
            unreduced=history.shard is not None and history.shard.unreduced(),
        )
        event.parameters.append(record)
        if gradient is not None:
            gradient, record.gradient = self._describe_gradient(entry, gradient)
            yield Read("fingerprint", [gradient], record.gradient, "fingerprint")
            yield Read("peak", [gradient], record.gradient, "peak")
        if record.gradient is None or record.gradient.mismatch is None:
            entry.rows = Rows.of(parameter, gradient, history.sweep)
        swept, record.period = meter.canonical(entry.rows.swept(parameter)), entry.rows.period
        if entry.rows.touched is not None and _is_lazy(optimizer, optimizer.param_groups[entry.group]):
            entry.before = swept.clone()
        yield Read("fingerprint", [swept], record, "swept")
        if touched := entry.rows.beyond_sweep(parameter):
            yield Read("fingerprint", touched, record, "touched")
        if not history.read and not history.synced:
            yield Read("fingerprint", [meter.canonical(parameter)], record, "start")
        if not history.updates:
            yield Read("finite", [parameter], record, "finite")
        history.sweep, history.read = history.sweep + 1, True

    def _describe_gradient(self, entry: Entry, stored: Tensor) -> tuple[Tensor, Gradient]:
        """The gradient's canonical form, and all that is known without reading its values."""
        name, history = entry.name, self._models.history[entry.name]
        gradient = values = stored
        whole = entry.parameter.grad
        assert whole is not None
        if is_sparse(stored):
            problem = journal_violation(
                self._recorder, stored, lambda problem: InvalidSparse(name=name, problem=f"in its gradient, {problem}")
            )
            values = parts(gradient := self._meter.canonical(stored, problem))[-1]
        return gradient, Gradient(
            layout=layout_name(gradient),
            peak=None,
            empty=values.numel() == 0,
            mismatch=mismatch(entry.parameter, whole),
            partial=history.shard is not None and history.shard.part(whole) is not None,
            stale=history.added_to and history.stale is not None and history.stale,
        )

    def _read_after(self, optimizer: Optimizer, entry: Entry, event: Updated) -> Iterator[Read]:
        meter, rows, history = self._meter, entry.rows, self._models.history[entry.name]
        parameter = history.local(entry.parameter)
        state = history.local_state(holder_of(optimizer).state.get(entry.parameter, {}))
        record = AfterUpdate(name=entry.name, weights="", owner=owner_of(optimizer, entry.parameter))
        event.parameters.append(record)
        swept, touched = meter.canonical(rows.swept(parameter)), rows.beyond_sweep(parameter)
        yield Read("fingerprint", [swept, *touched], record, "weights")
        yield Read("finite", [swept, *touched], record, "finite")
        if touched and history.sweep.bit_count() == 1:  # at updates 1, 2, 4, 8 and so on
            yield Read("fingerprint", touched, record, "touched")
        yield from read_state(record.state, state, parameter, rows, meter)
        if entry.before is not None:
            record.strayed = rows.first_changed_without_gradient(entry.before, parameter, meter)


def _weights(event: Updated, index: int) -> str:
    return event.parameters[index].weights


def _is_lazy(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether the optimizer promises to leave the rows without a gradient as they are."""
    lazy = isinstance(optimizer, optim.SparseAdam | optim.Adagrad | optim.SGD)
    return lazy and not group.get("momentum") and not group.get("weight_decay")


def _is_zero(count: Any) -> bool:
    return isinstance(count, Tensor) and count.is_cpu and count.numel() == 1 and not count.item()
