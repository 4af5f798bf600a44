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
from rig.store.events import Final, FinalParameter

_PROBE = 256  # values
_PLAIN = {bool, int, float, str}

_Kept = dict[str, tuple[Tensor, State]]  # by name: a parameter and its optimizer state


class _Trained(Struct):
    """A parameter as the last update left it."""

    fingerprint: str | None  # of all of it, or with `identity` of a probe
    identity: tuple[int, int] | None = None


class FinalWeights:
    """A script may change weights after its last update, so each reading says whether that has happened."""

    def __init__(self, recorder: Recorder, models: Models, in_script: bool) -> None:
        self._recorder, self._models, self._in_script = recorder, models, in_script
        # By the id of an optimizer or a module: what is read when that is freed.
        self._kept: dict[int, tuple[weakref.finalize[..., object], _Kept]] = {}
        self._trained: dict[str, _Trained] = {}
        self._unread: set[str] = set()  # since the last update
        self._generations: dict[str, tuple[History, int]] = {}  # a new parameter of the same name has a new history

    def note(self, optimizer: object, updated: dict[str, Tensor], read_whole: Mapping[str, str]) -> None:
        """`read_whole` has the fingerprints that this update has made of whole parameters."""
        if not self._in_script:
            return
        idle = {}  # no optimizer has updated them
        for name, parameter in self._models.parameters().items():
            if name in read_whole:
                self._trained[name] = _Trained(read_whole[name])
            elif (
                ((is_idle := not self._models.history[name].updates) or name in updated)
                and is_readable(weights := self._models.history[name].local(parameter))
                and not is_sparse(weights)
            ):
                self._trained[name] = _Trained(self._probe(weights), _identity(weights))
                if is_idle:
                    idle[name] = parameter
            elif name in updated:
                self._trained.pop(name, None)
            else:
                continue
            self._unread.add(name)
        kept = self._kept_for(optimizer)
        kept.clear()
        for name in updated.keys() & self._trained.keys():
            kept[name] = _keepable(updated[name]), _replicated_state(optimizer).get(updated[name], {})
        for name, module in self._models.owners() if len(self._kept) > 1 or idle else ():
            if name in idle:
                self._kept_for(module)[name] = _keepable(idle[name]), {}
            elif id(module) in self._kept:
                self._kept_for(module).pop(name, None)

    def journal(self, optimizers: Iterable[Optimizer]) -> None:
        self.release()
        with self._recorder.observing("the final weights", "step"):
            states = {id(key): state for optimizer in optimizers for key, state in _replicated_state(optimizer).items()}
            self._models.journal(self._models.model_tensors())
            parameters_now, histories = self._models.parameters(), self._models.history
            living = {name: each for name, each in parameters_now.items() if is_readable(histories[name].local(each))}
            gone = [name for name, history in histories.items() if history.reached or history.updates]
            parameters = [self._read(name, each, states.get(id(each), {})) for name, each in living.items()]
            parameters += [self._read(name, None, {}) for name in gone if name not in living]
            self._recorder.emit(Final(parameters=parameters))

    def before_load(self, module: nn.Module) -> None:
        """One rank may load the best checkpoint after training, so read the trained weights first."""
        if self._unread:
            with self._recorder.observing("the final weights", "step"):
                own = {id(each) for each in module.parameters()}
                names = {name for name, each in self._models.parameters().items() if id(each) in own} & self._unread
                self._journal({name: each[name] for _, each in self._kept.values() for name in each.keys() & names})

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
        whole, trained = meter.fingerprint(meter.canonical(parameter)), self._trained.get(name)
        if not self._in_script:
            final.weights = whole
        elif trained and trained.identity in (None, _identity(parameter)):
            now = self._probe(parameter) if trained.identity else whole
            final.weights = meter.derive(lambda whole, a, b: whole if a == b else None, whole, trained.fingerprint, now)
        final.rewritten = meter.derive(lambda weights, whole: None if weights else whole, final.weights, whole)
        final.finite = not (history.updates or history.reached) or meter.measure_one("finite", parameter)
        final.state = meter.fill(final.state, read_state(final.state, state, parameter, EVERY_ROW, meter))
        return final

    def _probe(self, parameter: Tensor) -> str | None:
        """A few evenly spaced values: a write through `.data`, as in averaging, does not change `_version`."""
        if not parameter.is_contiguous():
            return None
        flat = parameter.detach().view(-1)
        return self._recorder.meter.fingerprint(flat[:: max(1, len(flat) // _PROBE)].contiguous())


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
