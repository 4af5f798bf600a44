"""Compares each module's output and its gradient, sample by sample. This locates a mismatch and never decides one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rig.parity import samples
from rig.parity.samples import Batches, Samples
from rig.store.parity import Kind
from rig.store.report import Deviation, ModuleErrors
from rig.store.traces import Array, Output

Part = Literal["outputs", "gradients", "frozen"]

RELATIVE = 1e-5  # the least tolerance. Healthy float32 runs differ by about a fiftieth of it
HEADROOM = 8  # times the change that perturbed weights cause
EXPLAINED = 1e-3  # the share that a factor may leave unexplained


@dataclass(frozen=True)
class Side:
    """One step of one run."""

    batches: Batches
    ranks: int = 1
    """The number of ranks over which its gradients are averaged."""

    @property
    def loss(self) -> float:
        return sum(each.loss for each in self.batches) / self.ranks


@dataclass(frozen=True)
class Location:
    kind: Kind
    module: str | None = None
    factors: tuple[float, float] | None = None


@dataclass(frozen=True)
class _Pair:
    got: Array
    want: Array
    error: float
    allowed: float


class ModuleComparison:
    def __init__(
        self, got: Side, want: Side, perturbed: tuple[Side, Side] | None = None, relative: float = RELATIVE
    ) -> None:
        """`perturbed`: one run, and the same run with weights that were moved by a few rounding errors."""
        self._got, self._want, self._perturbed, self._relative = got, want, perturbed, relative
        self._samples = samples.align(got.batches, want.batches)
        first = want.batches[0] if want.batches and self._samples else None
        self._outputs = self._compare("outputs", list(first.outputs) if first else [])
        self._gradients = self._compare("gradients", list(first.gradients) if first else [])
        self._forward_order = [key[0] for key in want.batches[0].outputs] if want.batches else []
        # Without a gradient, padding cannot be told from data. So these only explain a first output that is wrong.
        if first and (pair := next(iter(self._outputs.values()), None)) and pair.error > pair.allowed:
            frozen = self._compare("frozen", [key for key in first.frozen if key not in first.outputs])
            self._outputs = frozen | self._outputs
            self._forward_order[:0] = [key[0] for key in frozen]

    def locate(self, factor: float | None) -> Location:
        """Where the gradients of the parameters go wrong. `factor` is the one that explains all of them, if any."""
        if key := next((key for key, pair in self._outputs.items() if pair.error > pair.allowed), None):
            return Location("activation", key[0])
        wrong = [key for key, pair in self._gradients.items() if pair.error > pair.allowed]
        # An outer module often returns the tensor of its last child, which is the more useful name.
        key = next((key for key in wrong if not self._has_children(key[0])), wrong[0]) if wrong else None
        if factor is not None:
            return Location("scaled", key and key[0], (factor, factor))
        if key is None:
            return Location("parameters" if self._gradients or self.same_loss() else "unlocated")
        if factors := self._factors(self._gradients[key]):
            return Location("scaled" if factors[1] - factors[0] < 1e-4 else "weighted", key[0], factors)
        return Location("same-loss" if self.same_loss() else "objective", key[0])

    def table(self, parameters: Mapping[str, Deviation], *, matched: bool) -> list[ModuleErrors]:
        """In forward order. If the parameters `matched`, an output that differs was only aligned wrongly."""
        owners = {name: name.rpartition(".")[0] for name in parameters}

        def worst(found: Sequence[Deviation]) -> Deviation | None:
            return max(found, key=lambda each: each.error / (each.threshold or 1e-300), default=None)

        def of(pairs: Mapping[Output, _Pair], module: str) -> Deviation | None:
            own = [p for key, p in pairs.items() if key[0] == module and not (matched and p.error > p.allowed)]
            return worst([Deviation(p.error / size, p.allowed / size) for p in own if (size := _norm(p.want))])

        return [
            ModuleErrors(
                name=module,
                output=of(self._outputs, module),
                output_gradient=of(self._gradients, module),
                parameter_gradients=worst([each for name, each in parameters.items() if owners[name] == module]),
            )
            for module in dict.fromkeys([*self._forward_order, *owners.values()])
        ]

    def _has_children(self, module: str) -> bool:
        return any(each != module and (not module or each.startswith(f"{module}.")) for each in self._forward_order)

    def _compare(self, part: Part, keys: Sequence[Output]) -> dict[Output, _Pair]:
        """Either of the first two dimensions may be the batch's, so a match along one of them counts."""
        tries = {key: [pair for axis in (0, 1) if (pair := self._along(part, key, axis))] for key in keys}
        return {key: next((p for p in each if p.error <= p.allowed), each[0]) for key, each in tries.items() if each}

    def _along(self, part: Part, key: Output, axis: int) -> _Pair | None:
        if (both := self._aligned(part, key, axis)) is None:
            return None
        gap = both[0] - both[1]
        if part == "outputs" and (used := self._aligned("gradients", key, axis)) and used[1].shape == gap.shape:
            gap *= (used[1] != 0).any(-1, keepdims=True)  # padding that the loss ignores may hold anything
        return _Pair(*both, _norm(gap), self._relative * _norm(both[1]) + HEADROOM * self._noise(part, key))

    def _aligned(self, part: Part, key: Output, axis: int) -> tuple[Array, Array] | None:
        assert self._samples is not None
        got, want = (
            _stacked(s, own, part, key, axis) for s, own in zip((self._got, self._want), self._samples, strict=True)
        )
        if got is None or want is None or got.ndim != want.ndim:
            return None
        got, want = _padded([got, want], self._samples[0].padded_left)
        return got, want

    def _noise(self, part: Part, key: Output) -> float:
        if self._perturbed is None:
            return 0.0
        base, moved = self._perturbed
        pairs = (
            (getattr(a, part).get(key), getattr(b, part).get(key))
            for a, b in zip(base.batches, moved.batches, strict=False)
        )
        gaps = (
            _norm(_known(a) - _known(b)) for a, b in pairs if a is not None and b is not None and a.shape == b.shape
        )
        return math.hypot(*gaps) / (base.ranks if part == "gradients" else 1)

    def same_loss(self) -> bool:
        noise = abs(self._perturbed[0].loss - self._perturbed[1].loss) if self._perturbed else 0.0
        return abs(self._got.loss - self._want.loss) <= HEADROOM * noise + self._relative / 5 * abs(self._want.loss)

    def _factors(self, pair: _Pair) -> tuple[float, float] | None:
        """Their range, if one factor explains the samples that share a batch in both runs."""
        assert self._samples is not None
        groups = np.stack([each.batches for each in self._samples], axis=1)
        fits = [
            fit(pair.got[own], pair.want[own])
            for g in np.unique(groups, axis=0)
            if _norm(pair.want[own := (groups == g).all(1)])
        ]
        factors = [each for each in fits if each is not None]
        return (min(factors), max(factors)) if factors and len(factors) == len(fits) else None


def marked(table: Sequence[ModuleErrors], first_wrong: str | None) -> list[ModuleErrors]:
    return [replace(row, first_wrong=row.name == first_wrong) for row in table]


def fit(got: Array, want: Array) -> float | None:
    """The factor that turns `want` into `got`, if there is one."""
    known = ~(np.isnan(got) | np.isnan(want))
    got, want = got[known], want[known]
    if not want.any():
        return None
    factor = float(got @ want / (want @ want))
    return factor if _norm(got - factor * want) <= EXPLAINED * _norm(got) else None


def _known(array: Array) -> Array:
    """With NaN, which is never compared, in place of infinity. Masked logits are infinite in a healthy model."""
    return np.where(np.isfinite(array), array.astype(float), np.nan)


def _norm(array: Array) -> float:
    return float(np.linalg.norm(np.nan_to_num(array)))


def _stacked(side: Side, own: Samples, part: Part, key: Output, axis: int) -> Array | None:
    arrays = [getattr(each, part).get(key) for each in side.batches]
    if any(a is None or a.ndim <= axis + 1 or a.shape[axis] != size for a, size in zip(arrays, own.sizes, strict=True)):
        return None
    if len({each.ndim for each in arrays}) > 1:
        return None
    rows = np.concatenate(_padded([np.moveaxis(_known(each), axis, 0) for each in arrays], own.padded_left))
    return np.asarray(rows[own.order] / (side.ranks if part == "gradients" else 1))


def _padded(arrays: Sequence[Array], left: bool) -> list[Array]:
    """To one shape behind the first dimension, with NaN."""
    shape = np.max([each.shape[1:] for each in arrays], axis=0)
    widths = ([(0, 0), *((n, 0) if left else (0, n) for n in shape - each.shape[1:])] for each in arrays)
    return [np.pad(each, width, constant_values=np.nan) for each, width in zip(arrays, widths, strict=True)]
