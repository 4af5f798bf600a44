"""Checks that the stages of a pipeline scale their gradients by one factor."""

import math
from collections import defaultdict

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.ranks import RankState
from rig.checks.shards import WITHOUT_WRAPPER, common_factor
from rig.checks.sketches import Vector
from rig.checks.updates import PairedStep
from rig.store.events import Reduction, Relayed, Rescaled

_Ranks = tuple[int, ...]
_Stages = dict[int, tuple[Rescaled, float, float]]  # by rank, with the factor and its tolerance
_CAST = 0.02  # by which a gradient's norm may change on its way to another stage


class StageFactorCheck(JournalCheck):
    """A stage that clips by its own norm, or has its own loss scale, does not train as the whole model would."""

    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._agreed: set[_Ranks] = set()  # the pipelines whose stages have all divided by one loss scale

    def see(self, step: PairedStep) -> Outputs:
        pipelines: dict[_Ranks, _Stages] = defaultdict(dict)
        for rank, event in step.of(Rescaled):
            state = self.ranks[rank]
            ranks = state.model_parallel.get("pipeline") if state.staged else self.context.copies.pipeline(rank)
            if ranks and (found := common_factor(_of_stage(state, event))):
                pipelines[ranks].setdefault(rank, (event, *found))
        for ranks, stages in pipelines.items():
            if len(stages) > 1:
                yield from self._compare(ranks, stages, _is_relayed_unchanged(step, ranks))

    def _compare(self, ranks: _Ranks, stages: _Stages, unchanged: bool | None) -> Outputs:
        low, *_, high = sorted(stages, key=lambda rank: stages[rank][1])
        (event, least, tolerance), most = stages[low], stages[high][1]
        tolerance = max(tolerance, stages[high][2])
        unscaled = _is_loss_scale(least, tolerance) and _is_loss_scale(most, tolerance)
        if math.isclose(least, most, rel_tol=tolerance):
            self._agreed.update([ranks] * bool(unscaled and unchanged))
            yield Count()
            return
        ratio = most / least if least > 0 else 0.0
        divided = ratio > 1.5 and math.isclose(ratio, round(ratio), rel_tol=tolerance)  # and not clipped
        # One stage alone may divide, by a loss scale or by the number of micro-batches, and send the result.
        alone = divided and most * ratio > 1 and not self.ranks[low].staged
        if unchanged is False or (unchanged is None and alone):
            yield Skip("the factors of the stages' gradients", "a stage may also scale the gradient that it sends")
            return
        yield Count()
        message = (
            f"Between backward and the update, the stages' gradients were multiplied by different factors: "
            f"{least:.4g} on rank {low}, and {most:.4g} on rank {high}."
        )
        raw = RawFinding(
            "step.shards-scaled-unequally",
            message,
            ranks=sorted({low, high}),
            where=event.where,
            severity=None if unscaled and unchanged and ranks in self._agreed else "warning",
            case="With stages that unscale" if divided else WITHOUT_WRAPPER,
            subject="stages",
        )
        yield self.at(low, event, raw)


def _of_stage(state: RankState, event: Rescaled) -> list[Reduction]:
    """No factor explains a gradient that the script has all-reduced, such as that of a table in two stages."""
    if state.staged:
        return [each for each in event.gradients if each.name in state.staged]
    summed = {name for each in state.followed.shared if each.what == "gradient" for name in each.names}
    return [each for each in event.gradients if each.name not in summed]


def _is_loss_scale(factor: float, tolerance: float) -> bool:
    return 0 < factor < 0.75 and math.isclose(factor, 2.0 ** round(math.log2(factor)), rel_tol=tolerance)


def _is_relayed_unchanged(step: PairedStep, ranks: _Ranks) -> bool | None:
    """Whether each stage began backward with the gradient of another stage's input. `None`: that was not seen."""
    norms: dict[str, list[tuple[int, float]]] = {"input": [], "output": []}
    for rank, event in step.of(Relayed):
        if rank in ranks and (vector := Vector.of(event.sketch)) and vector.norm:
            norms[event.of].append((rank, vector.norm))
    if any(len({rank for rank, _ in each}) < len(ranks) - 1 for each in norms.values()):
        return None
    return all(
        any(other != rank and math.isclose(norm, sent, rel_tol=_CAST) for other, sent in norms["input"])
        for rank, norm in norms["output"]
    )
