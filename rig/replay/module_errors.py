"""Finds the first wrong module of a Workload's step, from reruns that record activations.

These reruns only explain a comparison, and never decide one. The real step is not recorded, so nothing here can
change the training.
"""

import math
from collections.abc import Sequence

import torch

from rig.parity import modules
from rig.parity.modules import Location, ModuleComparison, Side
from rig.replay.rank_summary import RankSummary
from rig.replay.replay import Conditions, GradientsOnly, NotApplicable, Replay
from rig.replay.rerun_activations import RerunActivations
from rig.store.measurements import Difference
from rig.store.parity import Mismatch
from rig.store.report import Deviation, ModuleErrors


def rerun(replay: Replay, ranks: Sequence[RankSummary], conditions: Conditions, relative: float) -> ModuleComparison:
    """Compares the reruns of these ranks with the global batch. Without ranks, it only gives the modules' order."""

    def record(rank: int | None, passes: float) -> RerunActivations:
        activations = RerunActivations()
        try:
            with torch.compiler.set_stance("force_eager"):  # compiled code calls no modules
                replay.run(rank, GradientsOnly(backward_passes=passes), conditions, activations=activations)
        except NotApplicable:
            activations.micro_batches.clear()
        return activations

    by_rank = [record(rank, len(summary.losses)).micro_batches for rank, summary in enumerate(ranks)]
    got = [batch for own in by_rank for batch in own] if all(by_rank) else []
    return ModuleComparison(Side(got, len(ranks) or 1), Side(record(None, math.inf).micro_batches), relative=relative)


def table(comparison: ModuleComparison, differences: Sequence[Difference]) -> list[ModuleErrors]:
    parameters = {each.tensor: Deviation(each.error, each.threshold) for each in differences if each.tensor}
    return comparison.table(parameters, matched=not any(each.exceeds for each in differences))


def mismatch(
    step: int, comparison: ModuleComparison, rows: Sequence[ModuleErrors], wrong: Sequence[Difference]
) -> Mismatch:
    """`wrong` are the gradients that exceed their thresholds."""
    factor = _common_factor(wrong)
    location = comparison.locate(factor)
    aligned = any(row.output_gradient for row in rows)
    # A factor on the activations' gradients alone is one that the step undoes after backward.
    if factor is None and (not aligned or location.kind == "scaled"):
        location = Location("unrecorded")
    owners = {(each.tensor or "").rpartition(".")[0] for each in wrong}
    last = next(row.name for row in reversed(rows) if row.name in owners)
    module = last if location.module is None else location.module
    return Mismatch(kind=location.kind, step=step, module=module, factors=location.factors)


def _common_factor(wrong: Sequence[Difference]) -> float | None:
    """The factor that explains the error of every one of these gradients, if there is one."""
    if (factor := wrong[0].scale) is None:
        return None
    for each in wrong:
        if each.scale is None:
            return None
        # The part that the least-squares scale leaves is orthogonal to the reference.
        unexplained = math.sqrt(max(0.0, each.error**2 - (each.scale - 1) ** 2) + (each.scale - factor) ** 2)
        if unexplained > max(modules.EXPLAINED * abs(factor), each.threshold):
            return None
    return factor
