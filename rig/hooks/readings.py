"""Reads one parameter around an update, at a cost that depends on its gradient's size and not on its own."""

from collections.abc import Callable
from functools import lru_cache
from types import NoneType
from typing import Any

import torch
from msgspec import Struct, structs
from torch import Tensor

from rig import devices
from rig.hooks.meter import Digests, Meter
from rig.hooks.model_tensors import dtype_name, is_readable
from rig.hooks.recorder import Recorder
from rig.sparse.layouts import is_sparse, require_memory
from rig.sparse.reads import SHARES, Kind, Read
from rig.store.events import InvalidSparse

State = dict[Any, Any]  # an optimizer's, for one parameter
Field = str | tuple[str, str]
SWEEP_BYTES = 1 << 20


class Rows(Struct, frozen=True, gc=False):
    """The part of a parameter that one update looks at: its gradient's rows, and a window that sweeps the rest."""

    touched: Tensor | None  # None: the gradient is dense, or there is none. An invalid gradient has invalid ids
    window: slice | None  # None: every row
    period: int = 1
    share: int | None = None  # of the rows outside the window

    @classmethod
    def of(cls, parameter: Tensor, gradient: Tensor | None, turn: int, share: int | None = None) -> "Rows":
        if (gradient is not None and not gradient.is_sparse) or is_sparse(parameter) or parameter.numel() < 2:
            return EVERY_ROW if share is None else cls(None, None, 1, share)
        touched = gradient._indices()[0] if gradient is not None and gradient.sparse_dim() else None
        if (size := parameter.nbytes) <= SWEEP_BYTES:
            return cls(touched, None, 1, share)
        length, swept = parameter.shape[0], SWEEP_BYTES if share is None else SWEEP_BYTES // SHARES
        height = max(1, swept * length // size)
        period = -(-length // height)
        start = turn % period * height
        return cls(touched, slice(start, min(start + height, length)), period, share)

    def read(self, kind: Kind, tensor: Tensor, record: Any = None, field: Field = "") -> Read:
        """Of the swept rows and the gradient's."""
        ids = None if self.window is None else self.touched
        return Read(kind, (tensor,), record, field, None, self.window, ids, self.share)

    def read_swept(self, kind: Kind, tensor: Tensor, record: Any = None, field: Field = "") -> Read:
        return Read(kind, (tensor,), record, field, None, self.window, None, self.share)

    def read_touched(self, kind: Kind, tensor: Tensor, record: Any = None, field: Field = "") -> Read:
        return Read(kind, (tensor,), record, field, None, None, self.touched, self.share)

    def with_digests(self, read: Read) -> tuple[Tensor, list[Read]]:
        """A tensor for the digests of the swept rows, and the reads that fill it and do the work of `read`."""
        [tensor] = read.tensors
        height = tensor.shape[0] if self.window is None else self.window.stop - self.window.start
        digests = torch.empty(height, dtype=torch.int64, device=tensor.device)
        if tensor.dim() > 1:
            return digests, [structs.replace(read, digests=digests)]
        by_row = self.read_swept("fingerprint", tensor.detach()[:, None], {"": ""})  # a vector is hashed as one row
        return digests, [read, structs.replace(by_row, digests=digests)]

    def digests(self, before: Tensor, after: Tensor) -> Digests:
        assert self.touched is not None
        return before, after, self.touched, self.window.start if self.window else 0


EVERY_ROW = Rows(None, None)


def journal_violation(recorder: Recorder, tensor: Tensor, event: Callable[[str], InvalidSparse | None]) -> str | None:
    if not is_sparse(tensor):
        return None
    problem = recorder.meter.violation(tensor)
    recorder.emit(recorder.meter.derive(lambda problem: event(problem) if problem else None, problem))
    return problem


def spread(tensor: Tensor, most: int) -> Tensor:
    """At most so many evenly spaced values. It is a view, unless the tensor is not contiguous."""
    require_memory(tensor)
    return tensor.detach().reshape(-1)[:: -(-tensor.numel() // most) | 1]  # an even step could keep to a few columns


def mismatch(parameter: Tensor, gradient: Tensor) -> str | None:
    if gradient.shape != parameter.shape:
        return f"shape {list(gradient.shape)} against {list(parameter.shape)}"
    # `grad_dtype` is how newer versions of torch allow another dtype.
    if gradient.dtype != parameter.dtype and getattr(parameter, "grad_dtype", parameter.dtype) == parameter.dtype:
        return f"dtype {dtype_name(gradient)} against {dtype_name(parameter)}"
    if _on_different_devices(gradient, parameter):
        return f"device {devices.current.device_of(gradient)} against {devices.current.device_of(parameter)}"
    return None


def read_state(into: dict[str, str], state: State, parameter: Tensor, rows: Rows, meter: Meter) -> list[Read]:
    """Describe each entry of an optimizer's state in `into`. `#` marks a fingerprint."""
    reads, shape = [], parameter.shape
    for key, value in state.items():
        name = str(key)
        if not isinstance(value, Tensor):
            if isinstance(value, list | tuple) and value and all(map(_is_readable_tensor, value)):
                into[name] = "#"
                reads.append(Read("fingerprint", value, into, name))
            else:
                into[name] = setting(value, meter)
        elif not (own := value.shape) or not is_readable(value):
            into[name] = setting(value, meter)
        elif value.layout is torch.strided and own == shape:
            into[name] = "#"
            reads.append(rows.read("fingerprint", value, into, name))
        else:
            into[name] = "#"
            reads.append(Read("fingerprint", [meter.canonical(value) if value.is_sparse else value], into, name))
    return reads


def _is_readable_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and is_readable(value)


def setting(value: Any, meter: Meter) -> str:
    """A hyperparameter or a counter, exactly. Other objects go by their type, since a repr can hold an address."""
    if type(value) is Tensor and value.is_cpu and not value.dim():  # a step count
        return _count(number) if (number := value.item()) else _number(number)  # 0.0 and -0.0 are one key
    if isinstance(value, (bool, str, NoneType)):
        return repr(value)
    if isinstance(value, Tensor):
        if not is_readable(value):
            return type(value).__name__
        if value.numel() == 1:
            return meter.derive(_number, meter.read(value.reshape(())))
        return meter.derive("#".__add__, meter.fingerprint(value))
    if isinstance(value, list | tuple):
        return meter.derive(lambda items: f"({', '.join(items)})", [setting(item, meter) for item in value])
    if hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0:  # Python's and numpy's numbers
        return _number(value)
    return type(value).__name__


def _number(value: Any) -> str:
    return repr(float(value)).removesuffix(".0")


@lru_cache(maxsize=64)
def _count(value: float) -> str:
    """Most of an optimizer's parameters have the same."""
    return _number(value)


def misplaced_state(state: State, parameter: Tensor) -> dict[str, str]:
    """Scalars are exempt: torch keeps step counts on the CPU."""
    misplaced = {}
    for key, value in state.items():
        if isinstance(value, Tensor) and _on_different_devices(value, parameter) and value.dim():
            misplaced[str(key)] = devices.current.device_of(value)
    return misplaced


def _on_different_devices(one: Tensor, other: Tensor) -> bool:
    if devices.current.emulated:
        return devices.current.device_of(one) != devices.current.device_of(other)
    return not (one.is_cpu and other.is_cpu) and one.device != other.device  # `device` is slow to read
