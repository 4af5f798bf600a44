"""Reads one parameter around an update, at a cost that depends on its gradient's size and not on its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from types import NoneType
from typing import Any

from msgspec import Struct
from torch import Tensor

from rig import devices
from rig.hooks.meter import Meter, Read
from rig.hooks.model_tensors import dtype_name, is_readable
from rig.hooks.recorder import Recorder
from rig.sparse.layouts import is_sparse
from rig.store.events import InvalidSparse

State = dict[Any, Any]  # an optimizer's, for one parameter
SWEEP_BYTES = 1 << 20


class Rows(Struct, frozen=True):
    """The part of a parameter that one update looks at: its gradient's rows, and a window that sweeps the rest."""

    touched: Tensor | None  # None: the gradient is dense, or there is none
    window: slice | None  # None: every row
    period: int = 1

    @classmethod
    def of(cls, parameter: Tensor, gradient: Tensor | None, turn: int) -> "Rows":
        if (gradient is not None and not gradient.is_sparse) or is_sparse(parameter) or parameter.numel() < 2:
            return EVERY_ROW
        touched = None
        if gradient is not None and gradient.sparse_dim():
            touched = gradient._indices()[0].clamp(0, len(parameter) - 1)  # the gradient may be invalid
        if parameter.nbytes <= SWEEP_BYTES:
            return cls(touched, None)
        height = max(1, SWEEP_BYTES * len(parameter) // parameter.nbytes)
        period = math.ceil(len(parameter) / height)
        start = turn % period * height
        return cls(touched, slice(start, start + height), period)

    def swept(self, tensor: Tensor) -> Tensor:
        return tensor if self.window is None else tensor.detach()[self.window]

    def beyond_sweep(self, tensor: Tensor) -> list[Tensor]:
        if self.window is None or self.touched is None:
            return []
        return [tensor.detach().index_select(0, self.touched.to(tensor.device))]

    def first_changed_without_gradient(self, before: Tensor, parameter: Tensor, meter: Meter) -> list[int]:
        assert self.touched is not None
        start = self.window.start if self.window else 0
        first = meter.first_changed_row(before, self.swept(parameter), self.touched - start if start else self.touched)
        return meter.derive(lambda at: [] if at is None else [start + at], first)


EVERY_ROW = Rows(None, None)


def journal_violation(recorder: Recorder, tensor: Tensor, event: Callable[[str], InvalidSparse | None]) -> str | None:
    if not is_sparse(tensor):
        return None
    problem = recorder.meter.violation(tensor)
    recorder.emit(recorder.meter.derive(lambda problem: event(problem) if problem else None, problem))
    return problem


def spread(tensor: Tensor, most: int) -> Tensor:
    """At most so many evenly spaced values. It is a view, unless the tensor is not contiguous."""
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


def read_state(into: dict[str, str], state: State, parameter: Tensor, rows: Rows, meter: Meter) -> Iterator[Read]:
    """Describe each entry of an optimizer's state in `into`. `#` marks a fingerprint."""
    for key, value in state.items():
        if tensors := _state_tensors(value, parameter, rows, meter):
            into[name := str(key)] = "#"
            yield Read("fingerprint", tensors, into, name)
        else:
            into[str(key)] = setting(value, meter)


def _state_tensors(value: Any, parameter: Tensor, rows: Rows, meter: Meter) -> Sequence[Tensor]:
    if not isinstance(value, Tensor):
        return value if isinstance(value, list | tuple) and all(isinstance(item, Tensor) for item in value) else ()
    if not value.dim() or not is_readable(value):
        return ()
    if rows.window is None or is_sparse(value) or value.shape != parameter.shape:
        return [meter.canonical(value) if value.is_sparse else value]
    return [rows.swept(value), *rows.beyond_sweep(value)]


def setting(value: Any, meter: Meter) -> str:
    """A hyperparameter or a counter, exactly. Other objects go by their type, since a repr can hold an address."""
    if type(value) is Tensor and value.is_cpu and not value.dim():  # a step count
        return _number(value.item())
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


def misplaced_state(state: State, parameter: Tensor) -> dict[str, str]:
    """Scalars are exempt: torch keeps step counts on the CPU."""
    return {
        str(key): devices.current.device_of(value)
        for key, value in state.items()
        if isinstance(value, Tensor) and value.dim() and _on_different_devices(value, parameter)
    }


def _on_different_devices(one: Tensor, other: Tensor) -> bool:
    if devices.current.emulated:
        return devices.current.device_of(one) != devices.current.device_of(other)
    return not (one.is_cpu and other.is_cpu) and one.device != other.device  # `device` is slow to read
