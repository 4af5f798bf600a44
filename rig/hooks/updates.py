"""Records each outermost optimizer step: the gradients and weights that go in, the weights and state after."""

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rig.hooks import frames
from rig.hooks.ddp import DDPHooks
from rig.hooks.holdings import Holdings, is_readable
from rig.hooks.models import Models
from rig.hooks.readings import EVERY_ROW, Rows, misplaced_state, read_gradient, read_state, setting
from rig.hooks.recorder import Recorder, around, is_off
from rig.journal.events import AfterUpdate, BeforeUpdate, Final, FinalParameter, InvalidSparse, Updated, Updating
from rig.sparse.fingerprints import fingerprint
from rig.sparse.layouts import coalesced, is_sparse, peak

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Pending:
    """A parameter between the two halves of an update."""

    name: str
    rows: Rows
    before: Tensor | None  # a copy of the swept rows, if the optimizer promises to leave untouched ones alone


class UpdateHooks:
    def __init__(self, recorder: Recorder, models: Models, ddp: DDPHooks) -> None:
        self._recorder, self._models, self._ddp = recorder, models, ddp
        # Ids stand for the parameters: the optimizer keeps them alive, and a weak reference breaks `swap_tensors`.
        self._given: weakref.WeakKeyDictionary[Optimizer, dict[int, str]] = weakref.WeakKeyDictionary()
        self._pending: weakref.WeakKeyDictionary[Optimizer, dict[int, _Pending]] = weakref.WeakKeyDictionary()
        self._strangers = 0

    def install(self, stack: ExitStack) -> None:
        around(stack, Optimizer, "add_param_group")(self._add_group)
        stack.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        stack.callback(register_optimizer_step_post_hook(self._after_step).remove)

    def journal_final(self) -> None:
        with self._recorder.observing("the final weights", "step"):
            states = {id(key): state for optimizer in self._given for key, state in optimizer.state.items()}
            holdings, parameters = self._models.holdings(), []
            self._models.journal(holdings)
            for held in holdings:
                if (held.role == "parameter" or held.trainable) and is_readable(held.tensor):
                    history = self._models.history[held.name]
                    parameters.append(
                        FinalParameter(
                            name=held.name,
                            weights=fingerprint(coalesced(held.tensor)),
                            state=read_state(states.get(id(held.tensor), {}), held.tensor, EVERY_ROW),
                            reached=history.reached,
                            optimized=history.updates > 0,
                        )
                    )
            self._recorder.emit(Final(parameters=parameters))

    def _add_group(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self._recorder.observing("an optimizer's parameters", "step"):
            self._name_parameters(optimizer)

    def _name_parameters(self, optimizer: Optimizer) -> Holdings:
        given = self._given.setdefault(optimizer, {})
        if unknown := [parameter for _, parameter in _parameters(optimizer) if id(parameter) not in given]:
            self._models.adopt_owners(unknown)
        holdings = self._models.holdings()
        for _, parameter in _parameters(optimizer):
            if held := holdings.tensors.get(id(parameter)):
                given[id(parameter)] = held.name
            elif id(parameter) not in given:  # in no module
                given[id(parameter)] = f"tensor#{self._strangers}"
                self._strangers += 1
        self._models.journal(holdings)
        return holdings

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        if is_off() or self._is_inner(optimizer):
            return None
        self._pending.pop(optimizer, None)  # post hooks do not run after an exception
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._observe_before(optimizer)
            return None

        def observed_closure() -> Any:  # until the closure has run, the gradients are the last step's
            loss = closure()
            if optimizer not in self._pending:
                self._observe_before(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": observed_closure}
        return (args[0], observed_closure, *args[2:]), kwargs

    def _is_inner(self, optimizer: Optimizer) -> bool:
        """Whether another `step()` over the same parameters is on the stack: a subclass's, or a sharding wrapper's."""
        step = sys._getframe(2)
        outers = [f.f_locals["self"] for f in frames.stack() if f.f_code is step.f_code and f is not step]
        if not outers:
            return False
        own = {id(parameter) for _, parameter in _parameters(optimizer)}
        outers = [outer for outer in outers if not own or any(id(each) in own for _, each in _parameters(outer))]
        if outers and outers[-1] is not optimizer:
            self._given.pop(optimizer, None)
            what = f"the state of the {type(optimizer).__name__} inside {type(outers[-1]).__name__}"
            self._recorder.unchecked("step", what, "an inner optimizer's state may be sharded")
        return bool(outers)

    def _observe_before(self, optimizer: Optimizer) -> None:
        with self._recorder.observing("optimizer steps", "step", "gradient"):
            if (found_inf := getattr(optimizer, "found_inf", None)) is not None and found_inf.item():
                return  # GradScaler has told a fused optimizer to skip this update
            holdings = self._name_parameters(optimizer)
            names = {held.name for held in holdings if held.role == "parameter"}
            pending, parameters = {}, []
            for group, parameter in _parameters(optimizer):
                name = self._given[optimizer][id(parameter)]
                if id(parameter) not in holdings.tensors and name in names and parameter.grad is None:
                    parameters.append(BeforeUpdate(name=name, group=group, replaced=True))
                elif is_readable(parameter):
                    entry, pending[id(parameter)] = self._read_before(optimizer, group, name, parameter)
                    parameters.append(entry)
                else:
                    reason = f"the rig cannot read a {type(parameter).__name__} yet"
                    for family in ("step", "gradient"):
                        self._recorder.unchecked(family, name, reason)
            self._ddp.journal_buffers(holdings)
            self._recorder.emit(
                Updating(
                    optimizer=type(optimizer).__name__,
                    groups=[_settings(optimizer, group) for group in optimizer.param_groups],
                    parameters=parameters,
                    reductions=self._ddp.reductions,
                    in_join=self._recorder.joining,
                    where=frames.caller(),
                )
            )
            self._pending[optimizer] = pending

    def _read_before(
        self, optimizer: Optimizer, group: int, name: str, tensor: Tensor
    ) -> tuple[BeforeUpdate, _Pending]:
        history = self._models.history[name]
        description, gradient, problem = read_gradient(tensor)
        if problem:
            self._recorder.emit(InvalidSparse(name=name, problem=f"in its gradient, {problem}"))
        if description is not None:
            description.stale, history.reached = history.stale, True
        rows = EVERY_ROW if description and gradient is None else Rows.of(tensor, gradient, history.sweep)
        swept, touched = rows.swept(tensor), rows.beyond_sweep(tensor)
        entry = BeforeUpdate(
            name=name,
            group=group,
            gradient=description,
            swept=fingerprint(swept),
            touched=fingerprint(*touched) if touched else "",
            period=rows.period,
            start=None if history.updates or history.synced else fingerprint(coalesced(tensor)),
            misplaced_state=misplaced_state(optimizer.state.get(tensor, {}), tensor),
        )
        history.updates, history.sweep = history.updates + 1, history.sweep + 1
        history.applied, history.stale = description is not None, False
        promised = rows.touched is not None and _is_lazy(optimizer, optimizer.param_groups[group])
        return entry, _Pending(name, rows, swept.clone() if promised else None)

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_off() or optimizer not in self._pending or self._is_inner(optimizer):
            return
        pending = self._pending.pop(optimizer)
        with self._recorder.observing("optimizer steps", "step"):
            parameters = [
                _read_after(pending[id(parameter)], parameter, optimizer.state.get(parameter, {}))
                for _, parameter in _parameters(optimizer)
                if id(parameter) in pending
            ]
            hooked = bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            self._recorder.emit(Updated(parameters=parameters, hooked=hooked))


def _parameters(optimizer: Optimizer) -> Iterator[tuple[int, Tensor]]:
    for index, group in enumerate(optimizer.param_groups):
        yield from ((index, parameter) for parameter in group["params"])


def _settings(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, str]:
    """What the optimizer reads. Other keys, such as a scheduler's `initial_lr`, may differ and do no harm."""
    return {str(key): setting(value) for key, value in group.items() if key in optimizer.defaults}


def _is_lazy(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether the optimizer promises to leave the rows without a gradient as they are."""
    lazy = isinstance(optimizer, optim.SparseAdam | optim.Adagrad | optim.SGD)
    return lazy and not group.get("momentum") and not group.get("weight_decay")


def _read_after(pending: _Pending, parameter: Tensor, state: dict[Any, Any]) -> AfterUpdate:
    rows = pending.rows
    seen = [rows.swept(parameter), *rows.beyond_sweep(parameter)]
    return AfterUpdate(
        name=pending.name,
        weights=fingerprint(*seen),
        state=read_state(state, parameter, rows),
        finite=all(math.isfinite(peak(part)) for part in seen),
        strayed=None if pending.before is None or is_sparse(parameter) else rows.strayed(pending.before, parameter),
    )
