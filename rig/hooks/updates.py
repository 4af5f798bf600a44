"""Records an update: the gradients and weights that go in, and the weights and state that come out."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from rig.hooks import frames
from rig.hooks.ddp import DDPHooks
from rig.hooks.final_weights import FinalWeights
from rig.hooks.forward import journal_violation
from rig.hooks.model_tensors import is_readable
from rig.hooks.models import Models
from rig.hooks.readings import EVERY_ROW, Rows, mismatch, misplaced_state, read_state, setting
from rig.hooks.recorder import Recorder
from rig.hooks.reductions import ReductionHooks, can_sketch
from rig.sparse.layouts import layout_name, parts
from rig.store.events import AfterUpdate, BeforeUpdate, Event, Gradient, InvalidSparse, Overflowed, Updated, Updating


@dataclass
class Entry:
    """One of an optimizer's parameters."""

    name: str
    group: int
    parameter: Tensor
    replaced: bool
    rows: Rows = EVERY_ROW
    before: Tensor | None = None  # a copy of the swept rows, if the optimizer promises to leave untouched ones alone


class UpdateReader:
    def __init__(
        self, recorder: Recorder, models: Models, ddp: DDPHooks, reductions: ReductionHooks, finals: FinalWeights
    ) -> None:
        self._recorder, self._meter, self._models = recorder, recorder.meter, models
        self._ddp, self._reductions, self._finals = ddp, reductions, finals
        self._open: weakref.WeakKeyDictionary[Optimizer, list[Entry]] = weakref.WeakKeyDictionary()

    def before(self, optimizer: Optimizer, entries: list[Entry]) -> None:
        recorder = self._recorder
        readable = [entry for entry in entries if not entry.replaced and self._is_understood(entry)]
        self._open[optimizer] = readable
        if recorder.sampled:
            self._ddp.journal_buffers()
            self._reductions.before_update({entry.name: entry.parameter for entry in readable})
            replaced = [BeforeUpdate(name=e.name, group=e.group, replaced=True) for e in entries if e.replaced]
            event = Updating(
                optimizer=type(optimizer).__name__,
                groups=[self._settings(optimizer, group) for group in optimizer.param_groups],
                parameters=[*replaced, *(self._read_before(optimizer, entry) for entry in readable)],
                reductions=self._ddp.reductions,
                unfinished=self._reductions.unfinished(),
                in_join=recorder.joining,
                where=frames.caller(),
            )
            recorder.emit(self._unless_skipped(optimizer, event))
        for entry in readable:
            history = self._models.history[entry.name]
            history.updates, history.leftovers = history.updates + 1, []
            history.applied, history.added_to = entry.parameter.grad is not None, False
            if history.applied:
                history.reached = history.ever_applied = True

    def after(self, optimizer: Optimizer) -> None:
        if (entries := self._open.pop(optimizer, None)) is None:
            return
        whole: dict[str, str] = {}
        if self._recorder.sampled:
            parameters = [self._read_after(entry, optimizer.state.get(entry.parameter, {})) for entry in entries]
            whole = {e.name: read.weights for e, read in zip(entries, parameters, strict=True) if e.rows.window is None}
            hooked = bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            self._recorder.emit(self._unless_skipped(optimizer, Updated(parameters=parameters, hooked=hooked)))
        self._finals.note(optimizer, {entry.name: entry.parameter for entry in entries}, whole)

    def _is_understood(self, entry: Entry) -> bool:
        parameter = entry.parameter
        if is_readable(parameter) and not hasattr(parameter, "_fsdp_flattened"):
            return True
        kind = "FSDP" if is_readable(parameter) else type(parameter).__name__
        for family in ("step", "gradient", "reduction"):
            self._recorder.unchecked(family, f"{kind} parameters", "the rig does not understand them yet")
        return False

    def _unless_skipped(self, optimizer: Optimizer, event: Updating | Updated) -> Event | None:
        """GradScaler calls a fused optimizer even when it must skip the update, and tells it so by `found_inf`."""
        if not isinstance(found_inf := getattr(optimizer, "found_inf", None), Tensor):
            return event
        instead = Overflowed() if isinstance(event, Updating) else None
        return self._meter.derive(lambda skipped: instead if skipped else event, self._meter.read(found_inf.sum()))

    def _settings(self, optimizer: Optimizer, group: dict[str, Any]) -> dict[str, str]:
        """What the optimizer reads. Other keys, such as a scheduler's `initial_lr`, may differ and do no harm."""
        return {str(key): setting(value, self._meter) for key, value in group.items() if key in optimizer.defaults}

    def _read_before(self, optimizer: Optimizer, entry: Entry) -> BeforeUpdate:
        meter, parameter, history = self._meter, entry.parameter, self._models.history[entry.name]
        description, gradient = self._read_gradient(entry)
        if description is None or description.mismatch is None:
            entry.rows = Rows.of(parameter, gradient, history.sweep)
        history.sweep += 1
        swept, touched = meter.canonical(entry.rows.swept(parameter), None), entry.rows.beyond_sweep(parameter)
        if entry.rows.touched is not None and _is_lazy(optimizer, optimizer.param_groups[entry.group]):
            entry.before = swept.clone()
        state = optimizer.state.get(parameter, {})
        first, history.read = not history.read and not history.synced, True
        return BeforeUpdate(
            name=entry.name,
            group=entry.group,
            gradient=description,
            swept=meter.fingerprint(swept),
            touched=meter.fingerprint(*touched) if touched else "",
            period=entry.rows.period,
            start=meter.fingerprint(meter.canonical(parameter, None)) if first else None,
            misplaced_state=misplaced_state(state, parameter),
            again=history.applied and not history.added_to,
            finite=history.updates > 0 or meter.all_finite(parameter),
            fresh=not state or (isinstance(optimizer, optim.Adagrad) and _is_zero(state.get("step"))),
            sketch=meter.sketch(swept) if self._recorder.sketches and can_sketch(swept) else None,
        )

    def _read_gradient(self, entry: Entry) -> tuple[Gradient | None, Tensor | None]:
        meter, name = self._meter, entry.name
        if (stored := entry.parameter.grad) is None:
            return None, None
        problem = journal_violation(
            self._recorder, stored, lambda problem: InvalidSparse(name=name, problem=f"in its gradient, {problem}")
        )
        gradient, history = meter.canonical(stored, problem), self._models.history[name]
        description = Gradient(
            layout=layout_name(gradient),
            fingerprint=meter.fingerprint(gradient),
            peak=meter.peak(gradient),
            empty=parts(gradient)[-1].numel() == 0,
            mismatch=mismatch(entry.parameter, stored),
            stale=history.leftovers[0] if history.leftovers and history.added_to else False,
            sketch=meter.sketch(gradient) if self._recorder.sketches and can_sketch(gradient) else None,
        )
        return description, gradient

    def _read_after(self, entry: Entry, state: dict[Any, Any]) -> AfterUpdate:
        meter, rows, parameter = self._meter, entry.rows, entry.parameter
        seen = [meter.canonical(rows.swept(parameter), None), *rows.beyond_sweep(parameter)]
        doubled = self._models.history[entry.name].sweep.bit_count() == 1
        return AfterUpdate(
            touched=meter.fingerprint(*seen[1:]) if doubled and seen[1:] else "",
            name=entry.name,
            weights=meter.fingerprint(*seen),
            state=read_state(state, parameter, rows, meter),
            finite=meter.all_finite(*seen),
            strayed=None if entry.before is None else rows.first_strayed(entry.before, parameter, meter),
        )


def _is_lazy(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether the optimizer promises to leave the rows without a gradient as they are."""
    lazy = isinstance(optimizer, optim.SparseAdam | optim.Adagrad | optim.SGD)
    return lazy and not group.get("momentum") and not group.get("weight_decay")


def _is_zero(count: Any) -> bool:
    return isinstance(count, Tensor) and count.is_cpu and count.numel() == 1 and not count.item()
