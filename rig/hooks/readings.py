"""Reads one parameter around an update, at a cost that follows its gradient and not its size."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rig import virtual
from rig.hooks.holdings import dtype_name, is_readable
from rig.journal.events import Gradient
from rig.sparse.fingerprints import changed_rows, fingerprint
from rig.sparse.invariants import violation
from rig.sparse.layouts import coalesced, is_sparse, layout_name, parts, peak, touched_rows

SWEEP_BYTES = 1 << 20
_MOST_ROWS = 8


@dataclass(frozen=True)
class Rows:
    """The part of a parameter that one update looks at: its gradient's rows, and a window that sweeps the rest."""

    touched: Tensor | None  # None: the gradient is dense, or there is none
    window: slice | None  # None: every row
    period: int = 1

    @classmethod
    def of(cls, parameter: Tensor, gradient: Tensor | None, turn: int) -> "Rows":
        if is_sparse(parameter) or parameter.dim() == 0 or (gradient is not None and not gradient.is_sparse):
            return cls(None, None)
        touched = touched_rows(gradient) if gradient is not None and gradient.sparse_dim() else None
        if parameter.nbytes <= SWEEP_BYTES:
            return cls(touched, None)
        height = max(1, SWEEP_BYTES * len(parameter) // parameter.nbytes)
        period = math.ceil(len(parameter) / height)
        start = turn % period * height
        return cls(touched, slice(start, start + height), period)

    def swept(self, tensor: Tensor) -> Tensor:
        return coalesced(tensor) if self.window is None else tensor.detach()[self.window]

    def beyond_sweep(self, tensor: Tensor) -> list[Tensor]:
        return [] if self.window is None or self.touched is None else [tensor.detach().index_select(0, self.touched)]

    def strayed(self, before: Tensor, parameter: Tensor) -> list[int]:
        """The first few swept rows that changed without a gradient."""
        if before.numel() == 0:
            return []
        changed = changed_rows(before, self.swept(parameter)) + (self.window.start if self.window else 0)
        if self.touched is not None:
            changed = changed[~torch.isin(changed, self.touched)]
        return changed[:_MOST_ROWS].tolist()


EVERY_ROW = Rows(None, None)


def read_gradient(parameter: Tensor) -> tuple[Gradient | None, Tensor | None, str | None]:
    """Its description; the gradient, coalesced, if it is safe to index with; and the invariant that it breaks."""
    if (gradient := parameter.grad) is None:
        return None, None, None
    problem, mismatch = violation(gradient), _mismatch(parameter, gradient)
    gradient = gradient.detach() if problem else coalesced(gradient)
    largest = peak(gradient)
    description = Gradient(
        layout=layout_name(gradient),
        fingerprint=fingerprint(gradient),
        peak=largest if math.isfinite(largest) else None,
        empty=parts(gradient)[-1].numel() == 0,
        mismatch=mismatch,
    )
    return description, None if problem or mismatch else gradient, problem


def _mismatch(parameter: Tensor, gradient: Tensor) -> str | None:
    if gradient.shape != parameter.shape:
        return f"shape {list(gradient.shape)} against {list(parameter.shape)}"
    # `grad_dtype` is how newer versions of torch allow another dtype.
    if gradient.dtype != parameter.dtype and getattr(parameter, "grad_dtype", parameter.dtype) == parameter.dtype:
        return f"dtype {dtype_name(gradient)} against {dtype_name(parameter)}"
    if (device := virtual.device_of(gradient)) != (home := virtual.device_of(parameter)):
        return f"device {device} against {home}"
    return None


def read_state(state: dict[Any, Any], parameter: Tensor, rows: Rows) -> dict[str, str]:
    return {str(key): _state_value(value, parameter, rows) for key, value in state.items()}


def _state_value(value: Any, parameter: Tensor, rows: Rows) -> str:
    if isinstance(value, Tensor) and is_readable(value) and value.dim():
        rows = rows if value.shape == parameter.shape and not is_sparse(value) else EVERY_ROW
        return "#" + fingerprint(rows.swept(value), *rows.beyond_sweep(value))
    if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
        return "#" + fingerprint(*value)
    return setting(value)


def setting(value: Any) -> str:
    """A hyperparameter or a counter, exactly. Other objects go by their type, since a repr can hold an address."""
    if isinstance(value, Tensor) and is_readable(value):
        return setting(value.item()) if value.numel() == 1 else "#" + fingerprint(value)
    if isinstance(value, list | tuple):
        return f"({', '.join(map(setting, value))})"
    if isinstance(value, bool | str | None):
        return repr(value)
    if hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0:  # numpy's scalars too
        return repr(float(value)).removesuffix(".0")
    return type(value).__name__


def misplaced_state(state: dict[Any, Any], parameter: Tensor) -> dict[str, str]:
    """Scalars are exempt: torch keeps step counts on the CPU."""
    devices = {
        key: virtual.device_of(value) for key, value in state.items() if isinstance(value, Tensor) and value.dim()
    }
    home = virtual.device_of(parameter)
    return {str(key): device for key, device in devices.items() if device != home}
