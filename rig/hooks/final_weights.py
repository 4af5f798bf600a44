"""Reads every weight in full once training is over, which covers the rows that the sweep has not reached."""

import weakref
from collections.abc import Iterable, Mapping

from msgspec import Struct
from torch import Tensor, nn
from torch.optim import Optimizer

from rig.hooks.adapters.zero import holder_of
from rig.hooks.model_tensors import is_readable, may_be_sharded
from rig.hooks.models import History, Models
from rig.hooks.readings import EVERY_ROW, State, read_state
from rig.hooks.recorder import Recorder
from rig.sparse.layouts import is_sparse
from rig.sparse.reads import Read
from rig.store.events import Final, FinalParameter

_PROBE = 256  # values
_MOST_SEARCHES = 4  # in a step, for idle parameters. A script may have an optimizer for each parameter
_PLAIN = {bool, int, float, str}

_Kept = dict[str, tuple[Tensor, State]]  # by name: a parameter and its optimizer state


class _Trained(Struct):
    """A parameter as the last update left it."""

    fingerprint: str | None  # of all of it, or with `identity` of a share of its rows or else of a probe
    identity: tuple[int, int] | None = None
    share: int | None = None


class FinalWeights:
    """A script may change weights after its last update, so each reading says whether that has happened."""

    def __init__(self, recorder: Recorder, models: Models, in_script: bool) -> None:
        self._recorder, self._models, self._in_script = recorder, models, in_script
        # By the id of an optimizer or a module: what is read when that is freed.
        self._kept: dict[int, tuple[weakref.finalize[..., object], _Kept]] = {}
        self._trained: dict[str, _Trained] = {}
        self._unread: set[str] = set()  # since the last update
        self._idle: dict[str, int] = {}  # by name, the id of the module that keeps a parameter without an optimizer
        self._step, self._notes = 0, 0  # the step of the last update, and the updates before it in that step
        self._generations: dict[str, tuple[History, int]] = {}  # a new parameter of the same name has a new history
        self._walks = 0  # of the models, at the last search for fused tables
        if in_script:
            recorder.on_step.append(self._keep_fused)

    def note(
        self,
        optimizer: object,
        updated: dict[str, Tensor],
        read: Mapping[str, str],
        shares: Mapping[str, int | None] | None = None,
    ) -> None:
        """`read` has the fingerprints that this update has made of whole parameters, or of their `shares`."""
        if not self._in_script:
            return
        models, kept, states, probed = self._models, self._kept_for(optimizer), _replicated_state(optimizer), {}
        kept.clear()
        self._notes = self._notes + 1 if self._step == self._recorder.step else 0
        self._step, searches = self._recorder.step, self._notes < _MOST_SEARCHES
        current = (
            models.parameters()
            if searches
            else {name: each for name in updated if (each := models.parameter(name)) is not None}
        )
        for name, parameter in updated.items():
            if name not in current:
                if name not in self._trained:
                    continue
            elif name in read:
                share = shares[name] if shares else None
                identity = None if share is None else _identity(models.history[name].local(parameter))
                self._trained[name] = _Trained(read[name], identity, share)
            elif _can_probe(weights := models.history[name].local(current[name])):
                probed[name] = weights
            else:
                self._trained.pop(name, None)
                self._unread.add(name)
                continue
            self._unread.add(name)
            kept[name] = _keepable(parameter), states.get(parameter, {})
            if self._idle and (module := self._idle.pop(name, None)) in self._kept:
                self._kept[module][1].pop(name, None)
        if searches:
            probed |= self._note_idle(current)
        if probed:
            probes = self._recorder.meter.measure(map(_probe, probed.values()))
            for index, (name, weights) in enumerate(probed.items()):
                self._trained[name] = _Trained(self._recorder.meter.item(probes, index), _identity(weights))

    def _note_idle(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """The rank's values of the parameters that no optimizer has updated. Each is read when its module is freed."""
        histories = self._models.history
        idle = {name: histories[name].local(each) for name, each in parameters.items() if not histories[name].updates}
        idle = {name: weights for name, weights in idle.items() if _can_probe(weights)}
        self._unread.update(idle)
        for name in [name for name in self._idle if name in parameters and name not in idle]:
            if (module := self._idle.pop(name)) in self._kept and not self._models.is_fused(name):
                self._kept[module][1].pop(name, None)
        for name, owner in self._models.owners() if idle else ():
            if name in idle:
                self._kept_for(owner)[name], self._idle[name] = (_keepable(parameters[name]), {}), id(owner)
        return idle

    def _keep_fused(self) -> None:
        """No optimizer updates such a table, so it is read when its module is freed."""
        models = self._models
        if self._walks != models.walks:
            self._walks = models.walks
            for name, owner in models.owners():
                if models.is_fused(name) and (table := models.registered(name)) is not None:
                    self._kept_for(owner)[name] = table.detach(), {}

    def journal(self, optimizers: Iterable[Optimizer]) -> None:
        kept = {name: each for _, own in list(self._kept.values()) for name, each in own.items()}
        self.release()
        with self._recorder.observing("the final weights", "step"):
            states = {id(key): state for optimizer in optimizers for key, state in _replicated_state(optimizer).items()}
            self._models.journal(self._models.model_tensors())
            parameters_now, histories = self._models.parameters(), self._models.history
            living = {name: each for name, each in parameters_now.items() if is_readable(histories[name].local(each))}
            # A model may be gone while its optimizer, or a part of it, waits for the garbage collector.
            self._journal({name: each for name, each in kept.items() if name not in living and self._is_unread(name)})
            gone = [name for name, history in histories.items() if history.reached or history.updates]
            parameters = [self._read(name, each, states.get(id(each), {})) for name, each in living.items()]
            parameters += [self._read(name, None, {}) for name in gone if name not in living]
            self._recorder.emit(Final(parameters=parameters))
            self._recorder.note_kernel()

    def before_load(self, module: nn.Module) -> None:
        """One rank may load the best checkpoint after training, so read the trained weights first."""
        if self._unread:
            with self._recorder.observing("the final weights", "step"):
                own = {id(each) for each in module.parameters()}
                names = {name for name, each in self._models.parameters().items() if id(each) in own} & self._unread
                self._journal({name: each[name] for _, each in self._kept.values() for name in each.keys() & names})

    def _is_unread(self, name: str) -> bool:
        shard = self._models.history[name].shard
        return name in self._unread or (shard is not None and shard.fused)

    def _kept_for(self, owner: object) -> _Kept:
        if id(owner) not in self._kept:
            finalizer = weakref.finalize(owner, self._freed, id(owner))
            finalizer.atexit = False
            self._kept[id(owner)] = finalizer, {}
        return self._kept[id(owner)][1]

    def release(self) -> None:
        while self._kept:
            self._kept.popitem()[1][0].detach()

    def _freed(self, owner: int) -> None:
        _, kept = self._kept.pop(owner)
        with self._recorder.observing("the final weights", "step"):
            self._journal(kept)

    def _journal(self, kept: _Kept) -> None:
        if kept:
            self._recorder.emit(Final(parameters=[self._read(name, *kept[name]) for name in sorted(kept)]))

    def _read(self, name: str, parameter: Tensor | None, state: State) -> FinalParameter:
        meter, history = self._recorder.meter, self._models.history[name]
        final = FinalParameter(name=name, reached=history.reached, optimized=history.updates > 0, turn=history.sweep)
        final.applied, final.anew = history.ever_applied, name in self._unread
        self._unread.discard(name)
        earlier, generation = self._generations.get(name, (history, 0))
        final.generation = generation + (earlier is not history)
        self._generations[name] = history, final.generation
        if parameter is None:
            final.trainable = history.reached
            return final
        plain = parameter.requires_grad and not may_be_sharded(parameter)
        final.trainable = history.shard.is_trainable(parameter) if history.shard else plain
        # A fused table has no replica to be compared with, and reordering its shards would copy them.
        parameter = parameter.detach() if history.shard and history.shard.fused else history.local(parameter)
        state = history.local_state(state)
        final.gradient_pending = history.added_to
        if (since := history.unapplied_since) is not None:
            final.unapplied_since, final.cleared = since, history.updates_without >= len(history.waiting) // 2
        weights, trained = meter.canonical(parameter), self._trained.get(name)
        if history.updates or history.reached:
            reading = meter.measure_one("checked", weights)
            whole, final.finite = meter.item(reading, 0), meter.item(reading, 1)
        else:
            whole = meter.fingerprint(weights)
        if not self._in_script:
            final.weights = whole
        elif trained and trained.identity in (None, _identity(parameter)):
            again = Read("fingerprint", [weights], share=trained.share)
            again = _probe(parameter) if trained.share is None else again
            now = meter.derive("".join, meter.measure([again])) if trained.identity else whole
            final.weights = meter.derive(lambda whole, a, b: whole if a == b else None, whole, trained.fingerprint, now)
        final.rewritten = meter.derive(lambda weights, whole: None if weights else whole, final.weights, whole)
        final.state = meter.fill(final.state, read_state(final.state, state, parameter, EVERY_ROW, meter))
        return final


def _can_probe(weights: Tensor) -> bool:
    return is_readable(weights) and not is_sparse(weights)


def _probe(weights: Tensor) -> Read:
    """A few evenly spaced values: a write through `.data`, as in averaging, does not change `_version`."""
    return Read("fingerprint", [weights] if weights.is_contiguous() else [], spread=_PROBE)


def _replicated_state(optimizer: object) -> Mapping[Tensor, State]:
    """ZeroRedundancyOptimizer's own `state` is only what its last load left there."""
    return optimizer.state if isinstance(optimizer, Optimizer) and holder_of(optimizer) is optimizer else {}


def _keepable(parameter: Tensor) -> Tensor:
    """A hook or an attribute could lead back to its module or optimizer, which would then never be freed.

    Such a parameter is kept as an alias, which shares its memory and version counter and nothing else.
    """
    hooked = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    if not hooked and _PLAIN.issuperset(map(type, vars(parameter).values())):
        return parameter
    return parameter.detach().requires_grad_(parameter.requires_grad)


def _identity(parameter: Tensor) -> tuple[int, int]:
    return (0 if is_sparse(parameter) else parameter.data_ptr()), parameter._version
