"""Watches two things that torch does not check: assignments to `.data`, and newly built sparse tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import _builtins

from rig.hooks import frames
from rig.hooks.model_tensors import is_readable
from rig.hooks.models import Models
from rig.hooks.readings import journal_violation
from rig.hooks.recorder import Recorder, around, is_off
from rig.patching import Patches
from rig.store.events import InvalidSparse, Resized

_CONSTRUCTORS = [f"sparse_{kind}_tensor" for kind in ("coo", "csr", "csc", "bsr", "bsc", "compressed")]


class TensorHooks:
    def __init__(self, recorder: Recorder, models: Models, on_sparse: Callable[[Tensor], None]) -> None:
        self._recorder, self._models, self._on_sparse = recorder, models, on_sparse
        self._reported: set[tuple[str, str | None]] = set()  # once for each line of code is enough

    def install(self, patches: Patches) -> None:
        data = vars(torch._C.TensorBase)["data"]

        def assign(tensor: Tensor, value: Tensor) -> None:
            if not is_off():
                self._before_assignment(tensor, value)
            data.__set__(tensor, value)

        patches.set(Tensor, "data", property(data.__get__, assign))
        around(patches, Tensor, "_coalesced_", self._construct)
        for name in _CONSTRUCTORS:
            around(patches, torch, name, self._construct)
            # TorchScript knows torch's functions by identity.
            _builtins._register_builtin(getattr(torch, name), f"aten::{name}")
            patches.callback(_builtins._get_builtin_table().pop, id(getattr(torch, name)))

    def _before_assignment(self, tensor: Tensor, value: Any) -> None:
        with self._recorder.observing("assignments to .data", "gradient"):
            if tensor.grad_fn is None or not isinstance(value, Tensor) or tensor.shape == value.shape:
                return
            if self._is_first("resized", where := frames.caller()):
                selves = (frame.f_locals.get("self") for frame in frames.stack())
                module = next((self._label(each) for each in selves if isinstance(each, nn.Module)), None)
                event = Resized(module=module, before=tuple(tensor.shape), after=tuple(value.shape), where=where)
                self._recorder.tell(event)

    def _label(self, module: nn.Module) -> str:
        path = self._models.path_of(module)
        return f"{path} ({type(module).__name__})" if path else type(module).__name__

    def _construct(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        tensor = original(*args, **kwargs)
        with self._recorder.observing("sparse tensors as they are built", "gradient"):
            if self._recorder.sampled and is_readable(tensor):
                journal_violation(self._recorder, tensor, partial(self._invalid, frames.caller()))
                self._on_sparse(tensor)
        return tensor

    def _invalid(self, where: str | None, problem: str) -> InvalidSparse | None:
        return InvalidSparse(name=None, problem=problem, where=where) if self._is_first("invalid", where) else None

    def _is_first(self, kind: str, where: str | None) -> bool:
        first = (kind, where) not in self._reported
        self._reported.add((kind, where))
        return first
