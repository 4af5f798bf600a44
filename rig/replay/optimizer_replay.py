"""The reference "optimizer replay": applies the run's gradients and settings to a copy, and compares the results."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from rig import devices
from rig.hooks.adapters.dtensor import is_dtensor, local
from rig.replay.snapshot import duplicate
from rig.replay.tolerance import Tolerance, double, measure, norm
from rig.replay.trace import Listener, Trace
from rig.sparse.layouts import is_sparse, parts
from rig.store.measurements import Difference
from rig.training.setup import Training


class OptimizerReplay(Listener):
    def __init__(self, run: Trace, tolerance: float | None, settings: bool = True, fused: Sequence[str] = ()) -> None:
        """`fused` are tables that the copy updates during backward, as the run does."""
        self._run, self._copies_settings, self._fused = run, settings, fused
        self._tolerance = Tolerance.relative if tolerance is None else tolerance
        self._before: dict[str, tuple[Tensor, Tensor]] = {}  # the rows that have a gradient, and their old values

    def before_step(self, trace: Trace) -> None:
        with devices.current.suspended():
            for name in self._fused:
                weight = trace.trained[name].detach()
                self._before[name] = torch.arange(len(weight), device=weight.device), weight.clone()
            for name, gradient in self._run.applied.items():
                weight = local(trace.trained[name]).detach()
                if gradient is not None and not is_sparse(weight := torch.atleast_1d(weight)):
                    size, device = len(weight), weight.device
                    rows = parts(gradient)[0][0].unique() if gradient.is_sparse else torch.arange(size, device=device)
                    self._before[name] = rows, weight[rows]

    def before_update(self, trace: Trace, optimizer: Optimizer) -> None:
        turn, updates = len(trace.updates) - 1, self._run.updates
        if turn < len(updates) and updates[turn].gradients.keys() == trace.updates[turn].gradients.keys():
            for name, gradient in updates[turn].gradients.items():
                trace.trained[name].grad = None if gradient is None else _as_gradient_of(trace.trained[name], gradient)
            for group, settings in zip(optimizer.param_groups, updates[turn].settings, strict=False):
                group.update(settings if self._copies_settings else {})

    def compare(self, run: Training, copy: Training) -> list[Difference]:
        differences = []
        with devices.current.suspended():
            for name in (*(name for name in self._run.applied if name not in run.fused), *self._fused):
                difference = self._measure(name, run.trained[name], copy.trained[name], self._before.get(name))
                difference.what = "update"
                for key, actual, expected in () if difference.exceeds else _states(name, run, copy):
                    if (of_state := self._measure(name, actual, expected, None)).exceeds:
                        difference, of_state.what = of_state, f"optimizer state {key}"
                differences.append(difference)
        return differences

    def _measure(self, name: str, actual: Tensor, expected: Tensor, before: tuple[Tensor, Tensor] | None) -> Difference:
        actual, expected = local(actual), local(expected)
        if is_sparse(actual) or is_sparse(expected):
            return measure(name, double(actual), double(expected), self._tolerance * norm(double(expected)))
        actual, expected = torch.atleast_1d(actual.detach(), expected.detach())
        if torch.equal(actual, expected):
            return Difference(tensor=name, error=0.0, threshold=self._tolerance)
        rows = (actual != expected).reshape(len(actual), -1).any(1).nonzero().flatten()
        if before is not None:
            rows = torch.cat([rows, before[0]]).unique()
        found, wanted = double(actual[rows]), double(expected[rows])
        if not math.isfinite(norm(found) + norm(wanted)):  # the step checks report it
            return Difference(tensor=name, error=0.0, threshold=self._tolerance)
        # Non-deterministic kernels can round an entry the other way.
        rounding = torch.finfo(actual.dtype).eps * norm(wanted[found != wanted]) if actual.is_floating_point() else 0
        if before is not None:
            start = wanted.clone().index_copy_(0, torch.searchsorted(rows, before[0]), double(before[1]))
            found, wanted = found - start, wanted - start
        difference = measure(name, found, wanted, self._tolerance * norm(wanted) + rounding)
        difference.rows = rows[difference.rows].tolist()
        return difference


def _as_gradient_of(parameter: Tensor, values: Tensor) -> Tensor:
    if not is_dtensor(parameter):
        return duplicate(values)
    gradient = torch.empty_like(parameter)
    local(gradient).copy_(values)
    return gradient


def _states(name: str, run: Training, copy: Training) -> Iterator[tuple[str, Tensor, Tensor]]:
    for real, replayed in zip(run.optimizers, copy.optimizers, strict=True):
        expected = getattr(replayed, "state", {}).get(copy.trained[name], {})
        for key, value in getattr(real, "state", {}).get(run.trained[name], {}).items():
            other = expected.get(key)
            if isinstance(value, Tensor) and isinstance(other, Tensor) and value.shape == other.shape:
                yield str(key), value, other
