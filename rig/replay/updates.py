"""Optimizer replay: gives a copy the run's own gradients and settings, and compares what the updates leave."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from rig import virtual
from rig.replay.copies import duplicate
from rig.replay.distance import measure, norm, wide
from rig.replay.replay import Pass
from rig.replay.trace import Trace, Update
from rig.sparse.layouts import is_sparse, parts
from rig.store.measurements import Difference
from rig.training.setup import Training


class UpdateReplay:
    def __init__(self, run: Trace, tolerance: float | None, settings: bool = True) -> None:
        self._with_settings = settings
        self._run, self._share = run, 1e-4 if tolerance is None else tolerance
        self._before: dict[str, tuple[Tensor, Tensor]] = {}  # the rows that have a gradient, and what they held

    def steer(self, made: Pass) -> None:
        trace, trained = made.trace, made.copy.trained
        with virtual.suspended():
            for name, gradient in self._run.applied.items():
                if gradient is not None and not is_sparse(weight := torch.atleast_1d(trained[name].detach())):
                    rows = (
                        parts(gradient)[0][0].unique()
                        if gradient.is_sparse
                        else torch.arange(len(weight), device=weight.device)
                    )
                    self._before[name] = rows, weight[rows]

        def substitute(optimizer: Optimizer, own: Update) -> None:
            turn = len(trace.updates) - 1
            if (
                turn < len(self._run.updates)
                and (given := self._run.updates[turn]).gradients.keys() == own.gradients.keys()
            ):
                for name, gradient in given.gradients.items():
                    trained[name].grad = None if gradient is None else duplicate(gradient)
                for group, settings in zip(optimizer.param_groups, given.settings, strict=False):
                    group.update(settings if self._with_settings else {})

        trace.on_update = substitute

    def compare(self, run: Training, copy: Training) -> list[Difference]:
        differences = []
        for name in self._run.applied:
            difference = self._between(name, run.trained[name], copy.trained[name], self._before.get(name))
            difference.what = "update"
            for key, actual, expected in () if difference.exceeds else _states(name, run, copy):
                if (of_state := self._between(name, actual, expected, None)).exceeds:
                    difference, of_state.what = of_state, f"optimizer state {key}"
            differences.append(difference)
        return differences

    def _between(self, name: str, actual: Tensor, expected: Tensor, before: tuple[Tensor, Tensor] | None) -> Difference:
        if is_sparse(actual) or is_sparse(expected):
            return measure(name, wide(actual), wide(expected), self._share * norm(wide(expected)), None)
        actual, expected = torch.atleast_1d(actual.detach(), expected.detach())
        if torch.equal(actual, expected):
            return Difference(tensor=name, error=0.0, threshold=self._share)
        rows = (actual != expected).reshape(len(actual), -1).any(1).nonzero().flatten()
        if before is not None:
            rows = torch.cat([rows, before[0]]).unique()
        found, wanted = wide(actual[rows]), wide(expected[rows])
        if not math.isfinite(norm(found) + norm(wanted)):  # the step family reports it
            return Difference(tensor=name, error=0.0, threshold=self._share)
        # Kernels that do not repeat exactly can round an entry the other way.
        rounding = torch.finfo(actual.dtype).eps * norm(wanted[found != wanted]) if actual.is_floating_point() else 0
        if before is not None:
            start = wanted.clone().index_copy_(0, torch.searchsorted(rows, before[0]), wide(before[1]))
            found, wanted = found - start, wanted - start
        difference = measure(name, found, wanted, self._share * norm(wanted) + rounding, None)
        difference.rows = rows[difference.rows].tolist()
        return difference


def _states(name: str, run: Training, copy: Training) -> Iterator[tuple[str, Tensor, Tensor]]:
    for real, replayed in zip(run.optimizers, copy.optimizers, strict=True):
        expected = getattr(replayed, "state", {}).get(copy.trained[name], {})
        for key, value in getattr(real, "state", {}).get(run.trained[name], {}).items():
            if (
                isinstance(value, Tensor)
                and isinstance(other := expected.get(key), Tensor)
                and value.shape == other.shape
            ):
                yield str(key), value, other
