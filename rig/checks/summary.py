"""Says what was run: as it was planned, or for a script or a test, as it was observed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from rig.checks.ranks import RankState
from rig.store.events import Loss
from rig.store.records import WATCH
from rig.store.report import RunSummary
from rig.store.run import StoredRun
from rig.store.steps import Step
from rig.store.templates import Template

_MOST_LOSSES = 1000
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}


def summarise(run: StoredRun, states: Sequence[RankState]) -> RunSummary:
    """What was planned, or for a watched script, what was observed."""
    plan = run.plan
    summary = RunSummary(
        id=plan.run_id,
        name=plan.name,
        strategy=plan.strategy,
        world_size=plan.world_size,
        device=plan.device,
        dtype=plan.dtype,
        autocast=plan.autocast,
        backend=next((state.backend for state in states if state.backend), None),
        torch=next((state.started.torch for state in states if state.started and state.started.torch), None),
        kernel=" and ".join(sorted({each for state in states for each in state.kernels})) or None,
        steps=max((state.step + 1 for state in states if state.step is not None), default=0),
        command=plan.command,
        out=str(run.folder.path),
        nodes=plan.nodes,
        attempt=plan.attempt,
    )
    return _as_observed(summary, states) if (plan.strategy == WATCH or not plan.dtype) and states else summary


def _as_observed(summary: RunSummary, states: Sequence[RankState]) -> RunSummary:
    first = states[0]
    sharded = {each.by for each in first.shardings.values()}
    if strategy := next((by.lower() for by in ("TorchRec", "FSDP") if by in sharded), None):
        summary = replace(summary, strategy=strategy)
    elif first.groups.keys() - first.shardings.keys():
        summary = replace(summary, strategy="ddp")
    elif len(states) == 1 and first.wrapping:
        summary = replace(summary, strategy="dp", world_size=max(1, first.wrapping.devices))
    elif len(states) == 1:
        summary = replace(summary, strategy="single")
    if all(state.finished for state in states):  # a last evaluation that records gradients is no step
        summary = replace(summary, steps=max(state.trained for state in states))
    dtype = first.autocast or first.dtype
    device = summary.device or ("cuda" if first.on_gpus else "cpu")
    return replace(summary, device=device, dtype=_DTYPES.get(dtype, dtype), autocast=first.autocast is not None)


def losses_of(step: Step) -> dict[int, float | None]:
    """By rank, summed over accumulated backward passes. `None`: not finite."""
    totals: dict[int, float | None] = {}
    for rank, loss in step.of(Loss):
        earlier = totals.get(rank, 0.0) if loss.accumulated else 0.0
        totals[rank] = None if earlier is None or loss.value is None else earlier + loss.value
    return totals


class LossCurves:
    """Keeps every `_stride`th loss and the latest. The stride doubles whenever there are too many."""

    def __init__(self) -> None:
        self.by_rank: dict[int, list[tuple[int, float | None]]] = {}
        self._stride = 1

    def see(self, step: Step) -> None:
        self._add(step.number, losses_of(step))

    def repeat(self, steps: range, templates: Mapping[int, Template], wide: Mapping[int, NDArray[Any]]) -> None:
        """For steps that the checks do not see. `wide` has those columns of each rank's rows."""
        totals: dict[int, Any] = {}
        for rank, template in templates.items():
            for loss in template.columns_of(Loss):
                totals[rank] = (totals.get(rank, 0.0) if loss.accumulated else 0.0) + wide[rank][:, loss.value]
        first = -steps.start % self._stride
        kept = list(steps[first : -1 : self._stride])
        if len(kept) + max(map(len, self.by_rank.values()), default=0) < _MOST_LOSSES:
            for rank, values in totals.items():
                self._without_latest(rank).extend(zip(kept, values[first :: self._stride].tolist(), strict=False))
            rows: Iterable[int] = [len(steps) - 1]
        else:
            rows = (row for row, number in enumerate(steps) if number % self._stride < 2 or number == steps[-1])
        for row in rows:
            self._add(steps[row], {rank: values.item(row) for rank, values in totals.items()})

    def _without_latest(self, rank: int) -> list[tuple[int, float | None]]:
        losses = self.by_rank.setdefault(rank, [])
        if len(losses) > 1 and losses[-1][0] % self._stride:
            losses.pop()
        return losses

    def _add(self, step: int, totals: Mapping[int, float | None]) -> None:
        for rank, total in totals.items():
            (losses := self._without_latest(rank)).append((step, total))
            if len(losses) > _MOST_LOSSES:
                self._stride *= 2
                for series in self.by_rank.values():
                    series[1:-1] = [point for point in series[1:-1] if point[0] % self._stride == 0]
