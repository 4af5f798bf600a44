"""Records dropout that stays on in eval mode, in each model's first evaluations.

Many evaluations draw random numbers on purpose, as a VAE's does. So a draw only makes the next calls worth following.
"""

import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from rig.hooks import frames
from rig.hooks.collectives import has_compiled
from rig.hooks.inputs import random_state
from rig.hooks.model_tensors import has_dense_values, is_readable, values_in
from rig.hooks.models import Models
from rig.hooks.outputs import after_call
from rig.hooks.readings import spread
from rig.hooks.recorder import Recorder, is_off
from rig.patching import Function, Patches
from rig.sparse.layouts import is_sparse
from rig.store.events import EvalDropout

_WHAT = "dropout in eval mode"
_CALLS = 4  # of each class of model
_PROBE = 4096  # values
_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d")  # their `training` defaults to True
# The first takes no hook, and one would turn the second's fast path off.
_LEFT_ALONE = (torch.jit.ScriptModule, nn.TransformerEncoderLayer)


class _Call(Struct):
    """A call of a model that has drawn random numbers in eval mode before."""

    inputs: str
    followed: set[object] = set()  # the modules' ids, and the lines that called torch's dropout
    dropouts: int = 0  # calls of torch's dropout


class EvalDropoutHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._calls: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
        self._drawing: weakref.WeakSet[type] = weakref.WeakSet()
        self._call: _Call | None = None
        self._patches = Patches()  # for that call

    def install(self, patches: Patches) -> None:
        patches.callback(self._patches.close)

    def before_forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """For a module in eval mode."""
        if (calls := self._calls.get(type(module), 0)) >= _CALLS and self._call is None:
            return
        with self._recorder.observing(_WHAT, "step"):
            hookable = not isinstance(module, _LEFT_ALONE) and "_orig_mod" not in module._modules
            if self._call is None:
                self._calls[type(module)] = calls + 1
                if hookable and not frames.is_inside_module(beyond=1):
                    self._begin(module, inputs)
            if self._call is not None and hookable and inputs and isinstance(inputs[0], Tensor):
                self._follow(self._call, module, inputs[0])

    def _begin(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._after(model, partial(self._end, type(model), random_state()))
        if type(model) in self._drawing and not has_compiled():  # a patch could make dynamo compile again
            dense = [each for each in values_in(inputs) if has_dense_values(each)]
            self._call = _Call(self._recorder.meter.fingerprint(*dense) if dense else "")
            for name in _FUNCTIONS:  # a patch through `around` gets every argument, even one that was left out
                self._patches.set(nn.functional, name, self._watched(self._call, getattr(nn.functional, name)))

    def _end(self, kind: type, state: bytes, _: object) -> None:
        self._call = None
        self._patches.close()
        if state != random_state():
            self._drawing.add(kind)

    def _watched(self, call: _Call, original: Function) -> Function:
        @wraps(original)
        def dropout(input: Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
            if not is_off():
                call.dropouts += 1
                if p and not args and "training" not in kwargs and (where := frames.caller()) not in call.followed:
                    call.followed.add(where)
                    self._recorder.emit(EvalDropout(inputs=call.inputs, where=where))
            return original(input, p, *args, **kwargs)

        return dropout

    def _follow(self, call: _Call, module: nn.Module, given: Tensor) -> None:
        """Dropout that is written by hand: a module with no parts or weights."""
        own = frames.owner(getattr(getattr(module.forward, "__code__", None), "co_filename", torch.__file__)) != "torch"
        if (
            own
            and not (module._modules or module._parameters)
            and id(module) not in call.followed
            and is_readable(given)
        ):
            call.followed.add(id(module))
            if given.numel():
                before = given._nnz() if is_sparse(given) else spread(given, _PROBE).clone()
                label = self._models.path_of(module) or type(module).__name__
                event = EvalDropout(module=label, inputs=call.inputs, where=frames.caller())
                self._after(
                    module, partial(self._compare, call, event, given.shape, before, call.dropouts, random_state())
                )

    def _compare(
        self,
        call: _Call,
        event: EvalDropout,
        shape: torch.Size,
        before: Tensor | int,
        dropouts: int,
        state: bytes,
        output: object,
    ) -> None:
        """It keeps fewer entries of a sparse tensor. In a dense one it scales up all that it keeps, unlike a mask."""
        if call.dropouts != dropouts or state == random_state():
            return
        if not isinstance(output, Tensor) or not is_readable(output) or output.shape != shape:
            return
        if isinstance(before, int):
            if is_sparse(output) and output._nnz() < before:
                self._recorder.emit(event)
        elif has_dense_values(output) and output.is_floating_point() and output.device == before.device:
            after, meter = spread(output, _PROBE).float(), self._recorder.meter
            factor = after.abs().sum() / before.abs().where(after != 0, 0).float().sum()
            scaled = ((after == 0) | after.isclose(before * factor, rtol=0.02)).all() & (factor > 1.02)
            self._recorder.emit(meter.derive(lambda each, scaled: each if scaled else None, event, meter.read(scaled)))

    def _after(self, module: nn.Module, listener: Callable[[object], None]) -> None:
        """Give the output of the call that is beginning to `listener`."""

        def observed(output: object) -> None:
            with self._recorder.observing(_WHAT, "step"):
                listener(output)

        after_call(module, observed)
