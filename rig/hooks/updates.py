"""Records an update: the gradients and weights that go in, and the weights and state that come out."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, optim
from torch.optim import Optimizer

from rig.hooks import frames, light
from rig.hooks.adapters.zero import holder_of, owner_of
from rig.hooks.final_weights import FinalWeights
from rig.hooks.meter import Digests, is_only_rank
from rig.hooks.model_tensors import is_readable, may_be_sharded
from rig.hooks.models import History, Models
from rig.hooks.readings import EVERY_ROW, Rows, journal_violation, mismatch, misplaced_state, read_state, setting
from rig.hooks.recorder import Recorder
from rig.hooks.reductions import ReductionHooks
from rig.hooks.rereads import Rereads
from rig.sparse.layouts import layout_name, parts
from rig.sparse.reads import Read
from rig.store.events import AfterUpdate, BeforeUpdate, Event, Gradient, InvalidSparse, Overflowed, Updated, Updating

_CONSTANTS = (float, int, bool, str, type(None))


class Entry(Struct):
    """One of an optimizer's parameters."""

    name: str
    group: int
    parameter: Tensor
    replaced: bool


class _Open(Struct, gc=False):
    """A parameter whose update has begun."""

    entry: Entry
    history: History
    rows: Rows = EVERY_ROW
    digests: Tensor | None = None  # of the swept rows, if the optimizer promises to leave untouched ones alone
    rereads: Rereads | None = None


class _Plan:
    """What stays the same from one of an optimizer's updates to the next. It must not keep the optimizer alive."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.name, self.custom = type(optimizer).__name__, not type(optimizer).step.__module__.startswith("torch.")
        self.may_be_lazy = isinstance(optimizer, optim.SparseAdam | optim.Adagrad | optim.SGD)
        self.starts_with_state = isinstance(holder_of(optimizer), optim.Adagrad)
        self.settings: dict[tuple[int, Any], tuple[Any, str]] = {}  # by group and key: a constant, and its text

    def is_lazy(self, group: dict[str, Any]) -> bool:
        """Whether the optimizer promises to leave the rows without a gradient as they are."""
        return self.may_be_lazy and not group.get("momentum") and not group.get("weight_decay")


class UpdateReader:
    def __init__(self, recorder: Recorder, models: Models, reductions: ReductionHooks, finals: FinalWeights) -> None:
        self._recorder, self._meter, self._models = recorder, recorder.meter, models
        self._reductions, self.finals = reductions, finals
        self._plans: weakref.WeakKeyDictionary[Optimizer, _Plan] = weakref.WeakKeyDictionary()
        self._applied: defaultdict[str, light.AppliedGradients] = defaultdict(light.AppliedGradients)
        self._rereads: defaultdict[str, Rereads] = defaultdict(Rereads)
        self._open: weakref.WeakKeyDictionary[Optimizer, list[_Open]] = weakref.WeakKeyDictionary()

    def before(self, optimizer: Optimizer, entries: list[Entry]) -> None:
        recorder, histories = self._recorder, self._models.history
        opened = [_Open(entry, histories[entry.name]) for entry in entries if not entry.replaced]
        self._open[optimizer] = opened = list(filter(self._is_supported, opened))
        if recorder.sampled:
            if (plan := self._plans.get(optimizer)) is None:
                plan = self._plans[optimizer] = _Plan(optimizer)
            self._reductions.before_update({each.entry.name: each.entry.parameter for each in opened})
            event = Updating(
                optimizer=plan.name,
                groups=self._settings(optimizer, plan),
                parameters=[BeforeUpdate(name=e.name, group=e.group, replaced=True) for e in entries if e.replaced],
                reductions=recorder.reductions,
                unfinished=self._reductions.unfinished(),
                in_join=recorder.joining,
                custom=plan.custom,
                no_sync=recorder.no_sync,
                where=frames.caller(),
            )
            then: list[Callable[[], None]] = []
            filled = self._meter.fill(event, self._read_before(optimizer, plan, opened, event, then))
            filled = self._meter.derive(partial(_completed, then), filled) if then else filled
            recorder.emit(self._unless_skipped(optimizer, filled, Overflowed()))
        for each in opened:
            each.history.note_update(each.entry.parameter.grad is not None)

    def after(self, optimizer: Optimizer) -> None:
        if (opened := self._open.pop(optimizer, None)) is None:
            return
        meter, read, shares = self._meter, {}, {}
        if self._recorder.sampled:
            hooked = bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            event, windows = Updated(parameters=[], hooked=hooked), list[tuple[AfterUpdate, Digests]]()
            filled = meter.fill(event, self._read_after(optimizer, opened, event, windows))
            if windows:
                firsts = meter.first_changed_rows([digests for _, digests in windows])
                filled = meter.derive(partial(_note_strayed, [record for record, _ in windows]), filled, firsts)
            self._recorder.emit(self._unless_skipped(optimizer, filled, None))
            weights = meter.derive(_weights, filled)
            for index, each in enumerate(opened):
                if each.rows.window is None:
                    read[each.entry.name], shares[each.entry.name] = meter.item(weights, index), each.rows.share
            self._recorder.note_kernel()
        self.finals.note(optimizer, {each.entry.name: each.entry.parameter for each in opened}, read, shares)

    def _is_supported(self, opened: _Open) -> bool:
        history = opened.history
        weights = history.local(opened.entry.parameter)
        if is_readable(weights) if history.shard is not None else not may_be_sharded(weights):
            return True
        what = "flattened" if is_readable(weights) else type(weights).__name__
        self._recorder.unchecked(("step", "gradient", "reduction"), f"{what} parameters", "the rig cannot read them")
        return False

    def _unless_skipped(self, optimizer: Optimizer, event: Event, instead: Event | None) -> Event | None:
        """GradScaler calls a fused optimizer even when it must skip the update, and tells it so by `found_inf`."""
        if not isinstance(found_inf := getattr(optimizer, "found_inf", None), Tensor):
            return event
        return self._meter.derive(lambda skipped: instead if skipped else event, self._meter.read(found_inf.sum()))

    def _settings(self, optimizer: Optimizer, plan: _Plan) -> list[dict[str, str]]:
        """What the optimizer reads. Other keys, such as a scheduler's `initial_lr`, may differ and do no harm."""
        defaults, known, groups = holder_of(optimizer).defaults, plan.settings, []
        for index, group in enumerate(optimizer.param_groups):
            groups.append(described := dict[str, str]())
            for key, value in group.items():
                if (last := known.get((index, key))) is not None and last[0] is value:
                    described[str(key)] = last[1]
                elif key in defaults:
                    described[str(key)] = text = setting(value, self._meter)
                    if all(type(each) in _CONSTANTS for each in (value if type(value) is tuple else [value])):
                        known[index, key] = value, text
        return groups

    def _read_before(
        self, optimizer: Optimizer, plan: _Plan, opened: list[_Open], event: Updating, then: list[Callable[[], None]]
    ) -> Iterator[Read]:
        meter, states, is_light = self._meter, holder_of(optimizer).state, self._recorder.light
        for each in opened:
            entry, history, shard = each.entry, each.history, each.history.shard
            parameter, state = entry.parameter, states.get(entry.parameter) or {}
            if shard is None:
                gradient = parameter.grad
            else:
                gradient = history.local_gradient(parameter)
                parameter, state = shard.local(parameter), history.local_state(state)
            share = light.share_of(self._recorder, history, parameter.shape) if is_light else None
            record = BeforeUpdate(
                name=entry.name,
                group=entry.group,
                misplaced_state=misplaced_state(state, parameter),
                again=history.applied and not history.added_to,
                fresh=not state or (plan.starts_with_state and _is_zero(state.get("step"))),
                unreduced=shard is not None and shard.unreduced(),
                share=share,
            )
            event.parameters.append(record)
            if gradient is not None:
                gradient, record.gradient = self._describe_gradient(each, gradient, share)
                yield Read("summary", (gradient,), record.gradient, ("fingerprint", "peak"), share=share)
                if history.zeroed:
                    then.append(partial(_note_cleared, record.gradient))
                if is_light:
                    yield from self._applied[entry.name].reads(gradient, record.gradient, share, record.again, then)
            if record.gradient is None or record.gradient.mismatch is None:
                each.rows = Rows.of(parameter, gradient, history.sweep, share)
            else:
                each.rows = Rows(None, None, share=share)
            rows, weights = each.rows, meter.canonical(parameter) if parameter.is_sparse else parameter
            swept, record.period = rows.read_swept("fingerprint", weights, record, "swept"), rows.period
            if rows.touched is not None and plan.is_lazy(optimizer.param_groups[entry.group]):
                each.digests, reads = rows.with_digests(swept)
                yield from reads
            else:
                yield swept
            if rows.window is not None and rows.touched is not None:
                yield rows.read_touched("fingerprint", weights, record, "touched")
            if rows.window is not None or share is not None:
                each.rereads = self._rereads[entry.name]
                yield from each.rereads.before(weights, rows, history, record, then)
            if not history.read:
                self._models.first_updates += 1
                if not history.synced:
                    yield Read("fingerprint", [weights], record, "start")
            if not history.updates:
                yield Read("finite", [parameter], record, "finite")
            history.sweep, history.read = history.sweep + 1, True
        event.first_updates = self._models.first_updates

    def _describe_gradient(self, opened: _Open, stored: Tensor, share: int | None) -> tuple[Tensor, Gradient]:
        """The gradient's canonical form, and all that is known without reading its values."""
        name, history, parameter = opened.entry.name, opened.history, opened.entry.parameter
        gradient = values = stored
        layout, whole = "dense", stored if history.shard is None else parameter.grad
        assert whole is not None
        if stored.layout is not torch.strided:
            problem = journal_violation(
                self._recorder, stored, lambda problem: InvalidSparse(name=name, problem=f"in its gradient, {problem}")
            )
            if share is None or not is_only_rank():  # to coalesce would read every row
                gradient = self._meter.canonical(stored, problem)
            layout, values = layout_name(stored), parts(gradient)[-1]
        return gradient, Gradient(
            layout=layout,
            peak=None,
            empty=not values.numel(),
            mismatch=mismatch(parameter, whole),
            partial=history.shard is not None and history.shard.part(whole) is not None,
            stale=history.added_to and history.stale is not None and history.stale,
        )

    def _read_after(
        self, optimizer: Optimizer, opened: list[_Open], event: Updated, windows: list[tuple[AfterUpdate, Digests]]
    ) -> Iterator[Read]:
        """`windows` gets those whose digests must be compared."""
        meter, holder = self._meter, holder_of(optimizer)
        for each in opened:
            entry, history, rows = each.entry, each.history, each.rows
            parameter, state = entry.parameter, holder.state.get(entry.parameter) or {}
            record = AfterUpdate(name=entry.name, weights="")
            event.parameters.append(record)
            if holder is not optimizer:
                record.owner = owner_of(optimizer, parameter)
            if history.shard is not None:
                parameter, state = history.local(parameter), history.local_state(state)
            weights = meter.canonical(parameter) if parameter.is_sparse else parameter
            read = rows.read("checked", weights, record, ("weights", "finite"))
            if each.digests is None:
                yield read
            else:
                digests, reads = rows.with_digests(read)
                windows.append((record, rows.digests(each.digests, digests)))
                yield from reads
            if rows.window is not None and rows.touched is not None and history.sweep.bit_count() == 1:
                yield rows.read_touched("fingerprint", weights, record, "touched")  # at updates 1, 2, 4, 8 and so on
            if each.rereads is not None:
                yield from each.rereads.after(weights)
            if state:
                yield from read_state(record.state, state, parameter, rows, meter)


def _completed(then: list[Callable[[], None]], event: Updating) -> Updating:
    for complete in then:
        complete()
    return event


def _note_cleared(gradient: Gradient) -> None:
    """The script may have written a gradient of its own since."""
    gradient.cleared = gradient.peak == 0


def _weights(event: Updated) -> list[str]:
    return [each.weights for each in event.parameters]


def _note_strayed(records: list[AfterUpdate], event: Updated, firsts: list[int | None]) -> Updated:
    for record, first in zip(records, firsts, strict=True):
        record.strayed = [] if first is None else [first]
    return event


def _is_zero(count: Any) -> bool:
    return isinstance(count, Tensor) and count.is_cpu and count.numel() == 1 and not count.item()
