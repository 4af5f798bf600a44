"""Records where each learning-rate scheduler stands, in the few updates at which that can show a fault."""

import weakref
from typing import Any

from msgspec import Struct
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LRScheduler, ReduceLROnPlateau

from rig.hooks import frames
from rig.hooks.optimizers import parameters_of
from rig.hooks.recorder import Recorder, around
from rig.patching import Function, Patches
from rig.store.events import Misscheduled, SchedulerProblem

_WHAT = "learning-rate schedulers"


class _Known(Struct):
    where: str | None
    reported: bool = False


class ScheduleHooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._schedulers: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        self._updating: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._measured: tuple[int, float] | None = None  # since the last update: a plateau scheduler's id and value
        self._by_groups: dict[int, list[weakref.ref[Any]]] = {}  # in this step, by the id of `param_groups`
        recorder.on_step.append(self._by_groups.clear)

    def install(self, patches: Patches) -> None:
        around(patches, LRScheduler, "__init__", self._construct)
        around(patches, ReduceLROnPlateau, "step", self._step_on_plateau)

    def at_update(self, optimizer: Optimizer) -> None:
        self._measured = None
        first = optimizer not in self._updating
        self._updating.add(optimizer)
        if not self._schedulers:
            return
        with self._recorder.observing(_WHAT, "step"):
            own = self._schedulers_of(optimizer)
            # Of schedulers that follow each other, only the first has begun.
            resumed = first and _has_history(optimizer) and all(map(_is_at_start, own))
            for scheduler in own[:1] if resumed else ():
                self._journal(scheduler, "restarted")
            for scheduler in own:
                if type(scheduler) is CosineAnnealingLR and scheduler.last_epoch > scheduler.T_max + 1:
                    self._journal(scheduler, "overrun")
            for scheduler in () if own else list(self._schedulers):
                if scheduler.last_epoch > 0 and self._is_replaced(scheduler.optimizer, optimizer):
                    self._journal(scheduler, "detached")

    def _schedulers_of(self, optimizer: Optimizer) -> list[Any]:
        """They are searched once a step, since there may be an optimizer and a scheduler for each parameter."""
        if id(groups := optimizer.param_groups) not in self._by_groups:
            self._by_groups.clear()
            for each in self._schedulers:
                self._by_groups.setdefault(id(each.optimizer.param_groups), []).append(weakref.ref(each))
        known = (reference() for reference in self._by_groups.get(id(groups), ()))
        return [each for each in known if each is not None and each.optimizer.param_groups is groups]

    def _construct(self, original: Function, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        if type(scheduler).__hash__ is not None:
            self._schedulers[scheduler] = _Known(frames.caller())
            self._by_groups.clear()

    def _step_on_plateau(self, original: Function, scheduler: Any, metrics: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, metrics, *args, **kwargs)
        with self._recorder.observing(_WHAT, "step"):
            earlier, self._measured = self._measured, (id(scheduler), float(metrics))  # torch has read it too
            if earlier == self._measured:
                self._recorder.tell(
                    Misscheduled(scheduler="ReduceLROnPlateau", problem="repeated", where=frames.caller())
                )

    def _is_replaced(self, scheduled: Optimizer, updating: Optimizer) -> bool:
        """Whether it has the same parameters, but not the same settings, and never steps."""
        if scheduled in self._updating or any(a is b for a in scheduled.param_groups for b in updating.param_groups):
            return False
        ours, theirs = ({id(each) for _, each in parameters_of(optimizer)} for optimizer in (scheduled, updating))
        rates = [[float(group["lr"]) for group in each.param_groups[:1]] for each in (scheduled, updating)]
        return bool(ours & theirs) and rates[0] != rates[1]

    def _journal(self, scheduler: Any, problem: SchedulerProblem) -> None:
        if not (known := self._schedulers[scheduler]).reported:
            known.reported = True
            self._recorder.tell(Misscheduled(scheduler=type(scheduler).__name__, problem=problem, where=known.where))


def _has_history(optimizer: Optimizer) -> bool:
    """Before its first update, a step count can only come from a checkpoint. torch makes up a count of 1 for a load."""
    state: Any = next(iter(optimizer.state.values()), {})
    count = state.get("step") if isinstance(state, dict) else None
    if count is None:
        return isinstance(state, dict) and state.get("momentum_buffer") is not None
    return getattr(count, "is_cpu", True) and float(count) > 1


def _is_at_start(scheduler: Any) -> bool:
    """An exponential decay goes on from the restored rate by itself."""
    return scheduler.last_epoch == 0 and not isinstance(scheduler, ExponentialLR)
