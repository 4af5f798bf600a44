"""Reads every weight in full once training is over, which covers the rows that the sweep has not reached."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rig.hooks.holdings import is_readable
from rig.hooks.models import Models
from rig.hooks.readings import EVERY_ROW, SWEEP_BYTES, read_state
from rig.hooks.recorder import Recorder
from rig.journal.events import Final, FinalParameter
from rig.sparse.layouts import is_sparse

_PROBE = 256  # values


@dataclass
class _Estate:
    """An optimizer's large tables, held only for as long as it holds them itself."""

    tables: dict[str, Tensor] = field(default_factory=dict)
    state: dict[Tensor, Any] = field(default_factory=dict)


class Finals:
    """After its last update a script may change weights on one rank, say to save the best. Those are left out."""

    def __init__(self, recorder: Recorder, models: Models, in_script: bool) -> None:
        self._recorder, self._models, self._in_script = recorder, models, in_script
        self._estates: weakref.WeakKeyDictionary[Optimizer, _Estate] = weakref.WeakKeyDictionary()
        self._marks: dict[str, tuple[tuple[int, int], str | None]] = {}  # as the last update left each parameter
        self._finalizers: list[weakref.finalize[..., Optimizer]] = []

    def note(self, optimizer: Optimizer, updated: dict[str, Tensor]) -> None:
        if not self._in_script:
            return
        large = {name: each for name, each in updated.items() if _is_large(each)}
        for name, parameter in self._models.parameters().items():
            # A small one was read whole at its update, so the end could add only what the script did afterwards.
            wanted = name in large or not self._recorder.sampled or not self._models.history[name].updates
            if wanted and is_readable(parameter) and not is_sparse(parameter):
                self._marks[name] = (_identity(parameter), self._probe(parameter))
            elif name in updated:
                self._marks.pop(name, None)
        if large:
            if (estate := self._estates.get(optimizer)) is None:
                estate = self._estates[optimizer] = _Estate()
                self._finalizers = [each for each in self._finalizers if each.alive]
                self._finalizers.append(weakref.finalize(optimizer, self._journal_estate, estate))
                self._finalizers[-1].atexit = False
            estate.tables, estate.state = large, optimizer.state

    def journal(self, optimizers: Iterable[Optimizer]) -> None:
        self.close()
        with self._recorder.observing("the final weights", "step"):
            states = {id(key): state for optimizer in optimizers for key, state in optimizer.state.items()}
            self._models.journal(self._models.holdings())
            living = {name: each for name, each in self._models.parameters().items() if is_readable(each)}
            gone = [name for name, history in self._models.history.items() if history.reached or history.updates]
            parameters = [self._read(name, each, states.get(id(each), {})) for name, each in living.items()]
            parameters += [self._read(name, None, {}) for name in gone if name not in living]
            self._recorder.emit(Final(parameters=parameters))

    def close(self) -> None:
        while self._finalizers:
            self._finalizers.pop().detach()

    def _journal_estate(self, estate: _Estate) -> None:
        with self._recorder.observing("the final weights", "step"):
            parameters = [self._read(name, each, estate.state.get(each, {})) for name, each in estate.tables.items()]
            self._recorder.emit(Final(parameters=parameters))

    def _read(self, name: str, parameter: Tensor | None, state: dict[Any, Any]) -> FinalParameter:
        meter, history = self._recorder.meter, self._models.history[name]
        final = FinalParameter(name=name, reached=history.reached, optimized=history.updates > 0, turn=history.sweep)
        final.applied = history.ever_applied
        if parameter is None:
            final.trainable = history.reached
            return final
        final.trainable = parameter.requires_grad and not hasattr(parameter, "_fsdp_flattened")
        mark = self._marks.get(name)
        if not self._in_script or (mark and mark[0] == _identity(parameter)):
            whole = meter.fingerprint(meter.canonical(parameter, None))
            probes = (mark[1], self._probe(parameter)) if mark else (None, None)
            final.weights = meter.derive(lambda whole, then, now: whole if then == now else None, whole, *probes)
            final.finite = not history.updates or meter.all_finite(parameter)
            final.state = read_state(state, parameter, EVERY_ROW, meter)
        return final

    def _probe(self, parameter: Tensor) -> str | None:
        """A few values from all over it: writing through `.data`, as averaging does, leaves `_version` as it was."""
        if not parameter.is_contiguous():
            return None
        flat = parameter.detach().view(-1)
        return self._recorder.meter.fingerprint(flat[:: max(1, len(flat) // _PROBE)].contiguous())


def _is_large(parameter: Tensor) -> bool:
    sparse_gradient = parameter.grad is None or parameter.grad.is_sparse
    return sparse_gradient and not is_sparse(parameter) and parameter.nbytes > SWEEP_BYTES


def _identity(parameter: Tensor) -> tuple[int, int]:
    return parameter.data_ptr(), parameter._version
