"""Finds updates that no torch optimizer makes: the script's own, another library's, or the copy from master weights.

The weights are read after each backward pass, and again when training goes on. If they have changed, that is an update.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import cast

import torch
from msgspec import Struct, structs
from torch import Tensor, nn

from rig.hooks import frames
from rig.hooks.clock import Clock
from rig.hooks.final_weights import FinalWeights
from rig.hooks.model_tensors import is_readable
from rig.hooks.models import Models
from rig.hooks.optimizers import OptimizerHooks
from rig.hooks.readings import Rows, spread
from rig.hooks.recorder import Recorder
from rig.hooks.reductions import ReductionHooks
from rig.sparse.layouts import is_sparse, layout_name, parts
from rig.store.events import MANUAL, AfterUpdate, BeforeUpdate, Gradient, Updated, Updating

_WHAT = "updates that no torch optimizer makes"
_PROBE = 4096  # values
_IDLE_STEPS, _IDLE_PASSES = 4, 1024  # after which a parameter that has never changed is no longer read


class _Before(Struct):
    record: BeforeUpdate
    rows: Rows
    weights: str  # a fingerprint of the swept rows and the gradient's
    probe: tuple[Tensor, Tensor]  # some weights, and their gradient


class _Owner:
    """It stands for an optimizer, and is freed with the model."""


class ManualUpdates:
    def __init__(
        self,
        recorder: Recorder,
        models: Models,
        clock: Clock,
        optimizers: OptimizerHooks,
        reductions: ReductionHooks,
        finals: FinalWeights,
    ) -> None:
        self._recorder, self._models, self._clock, self._meter = recorder, models, clock, recorder.meter
        self._optimizers, self._reductions, self._finals = optimizers, reductions, finals
        self._before: dict[str, _Before] = {}
        self._first_step: dict[str, int] = {}
        self._passes: Counter[str] = Counter()
        self._owners: weakref.WeakKeyDictionary[nn.Module, _Owner] = weakref.WeakKeyDictionary()
        self._where: str | None = None
        self._frozen: dict[str, tuple[int, int]] = {}  # the id and version of each at the latest pass
        self._looked = False  # since a forward pass began
        self.on_update: list[Callable[[], None]] = []

    def after_backward(self, trainables: dict[str, Tensor]) -> None:
        self._before, self._looked = {}, False
        if not self._clock.running:
            return
        if self._recorder.step < _IDLE_STEPS:
            with self._recorder.observing(_WHAT, "step"):
                self._note_frozen()
        with self._recorder.observing(_WHAT, "step"):
            held = self._optimizers.held()
            own = {
                name: each for name, each in trainables.items() if id(each) not in held and self._is_read(name, each)
            }
            self._before = {name: self._read(name, each) for name, each in own.items()}
            self._where = frames.caller() if own else None

    def _note_frozen(self) -> None:
        """A script may keep a table out of autograd, and apply the gradients of its lookups itself."""
        history, earlier = self._models.history, self._frozen
        frozen = ((name, each) for name, each in self._models.parameters().items() if not each.requires_grad)
        plain = ((name, each) for name, each in frozen if history[name].shard is None and is_readable(each))
        self._frozen = {name: (id(each), each._version) for name, each in plain if not each.is_inference()}
        for name, (key, version) in self._frozen.items():
            if (last := earlier.get(name)) and last[0] == key and last[1] != version:
                why = f"{name} has requires_grad=False, and the script changes it by a rule of its own"
                self._recorder.unchecked("step", "the updates of weights outside autograd", why)

    def training_continues(self) -> None:
        """Before a forward or backward pass. A forward pass may itself change weights, as `max_norm` does."""
        if self._before and not self._looked:
            self._looked = True
            self.look()

    def look(self) -> None:
        """This waits for the GPU, since the number of the step depends on the result."""
        if not self._before:
            return
        with self._recorder.observing(_WHAT, "step"):
            parameters, meter = self._models.parameters(), self._meter
            alive = {name: parameters[name] for name in self._before if name in parameters}
            readings = {name: [self._before[name].weights, self._weights(name, each)] for name, each in alive.items()}
            meter.fetch()
            changed = {name: new for name, (old, new) in meter.resolve(readings).items() if old != new}
            if changed:
                self._journal({name: alive[name] for name in changed}, changed)

    def before_zero_grad(self) -> None:
        if not self._looked:
            self.look()

    def before_load(self, module: nn.Module) -> None:
        """To load a checkpoint is no update."""
        self.look()
        if self._before:
            with self._recorder.observing(_WHAT, "step"):
                own, parameters = {id(each) for each in module.parameters()}, self._models.parameters()
                self._before = {
                    name: each for name, each in self._before.items() if id(parameters.get(name)) not in own
                }

    def _is_read(self, name: str, parameter: Tensor) -> bool:
        history = self._models.history[name]
        if (gradient := history.local_gradient(parameter)) is None or not history.added_to:
            return False
        self._passes[name] += 1
        idle = self._recorder.step - self._first_step.setdefault(name, self._recorder.step)
        given_up = not history.updates and (idle >= _IDLE_STEPS or self._passes[name] > _IDLE_PASSES)
        weights = history.local(parameter)
        return not given_up and is_readable(weights) and is_readable(gradient) and not is_sparse(weights)

    def _read(self, name: str, parameter: Tensor) -> _Before:
        meter, history = self._meter, self._models.history[name]
        parameter, gradient = history.local(parameter), history.local_gradient(parameter)
        assert gradient is not None
        rows = Rows.of(parameter, gradient, history.sweep)
        if rows.touched is not None:  # the script may change the gradient in place before the weights are read again
            rows = structs.replace(rows, touched=rows.touched.clone())
        described = Gradient(layout=layout_name(gradient), peak=meter.measure_one("peak", parts(gradient)[-1]))
        described.stale = history.stale is not None and history.stale
        if history.synced:  # otherwise the script may yet reduce it
            described.fingerprint = meter.fingerprint(meter.canonical(gradient))
        record = BeforeUpdate(name=name, group=0, gradient=described, period=rows.period)
        record.swept = weights = self._meter.measure_read(rows.read_swept("fingerprint", parameter))
        if rows.window is not None and rows.touched is not None:
            weights = self._meter.measure_read(rows.read("fingerprint", parameter))
        if not history.read and not history.synced:
            record.start = meter.fingerprint(parameter)
        values = parts(gradient)[-1]
        return _Before(
            record, rows, weights, (_probe(parameter, rows), _spread(values[:_PROBE] if gradient.is_sparse else values))
        )

    def _weights(self, name: str, parameter: Tensor) -> str:
        rows, parameter = self._before[name].rows, self._models.history[name].local(parameter)
        return cast(str, self._meter.measure_read(rows.read("fingerprint", parameter)))

    def _after(self, name: str, parameter: Tensor, before: _Before) -> AfterUpdate:
        """Without the gradient's rows, which were read before any reduction by hand, and so may differ by rank."""
        weights, meter, (old, gradient) = self._models.history[name].local(parameter), self._meter, before.probe
        record, new = AfterUpdate(name=name, weights=""), _probe(weights, before.rows)
        if new.shape == old.shape == gradient.shape:
            record.descent = meter.number(nn.functional.cosine_similarity(old - new, gradient, dim=0, eps=1e-30))
        return meter.fill(record, [before.rows.read_swept("checked", weights, record, ("weights", "finite"))])

    def _journal(self, parameters: dict[str, Tensor], weights: dict[str, str]) -> None:
        recorder, before = self._recorder, {name: self._before.pop(name) for name in parameters}
        for listener in self.on_update:
            listener()
        if recorder.sampled:
            self._reductions.before_update(parameters)
            records = [each.record for each in before.values()]
            begun = Updating(optimizer=MANUAL, groups=[{}], parameters=records, where=self._where)
            begun.reductions, begun.in_join, begun.no_sync = recorder.reductions, recorder.joining, recorder.no_sync
            self._models.first_updates += sum(not self._models.history[name].read for name in parameters)
            begun.first_updates = self._models.first_updates
            recorder.emit(begun)
            recorder.emit(
                Updated(parameters=[self._after(name, each, before[name]) for name, each in parameters.items()])
            )
        for name, parameter in parameters.items():
            history = self._models.history[name]
            history.note_update(True)
            history.applied = parameter.grad is not None
            history.sweep, history.read = history.sweep + recorder.sampled, history.read or recorder.sampled
        module = next((each for name, each in self._models.owners() if name in parameters), None)
        owner = _Owner() if module is None else self._owners.setdefault(module, _Owner())
        self._finals.note(
            owner, parameters, {name: weights[name] for name, each in before.items() if each.rows.window is None}
        )
        self._clock.after_manual_update()


def _probe(weights: Tensor, rows: Rows) -> Tensor:
    if rows.touched is None:
        return _spread(weights)
    return _spread(weights.detach()[rows.touched[:_PROBE].to(weights.device).clamp(0, len(weights) - 1)])


def _spread(values: Tensor) -> Tensor:
    return spread(values, _PROBE).real.to(torch.float32, copy=True)
