"""The reference "shard replay": reruns each rank's batch with that rank's random state, and averages the gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from rig import devices
from rig.replay.exact_check import ExactCheck
from rig.replay.rank_summary import RankSummary
from rig.replay.replay import SAME_AS_RUN, Conditions, GradientsOnly, NotApplicable, Replay
from rig.replay.tolerance import Tolerance, add, double, norm
from rig.replay.trace import Gradients
from rig.sparse.layouts import parts


@dataclass
class Average:
    gradients: Gradients
    magnitudes: dict[str, float]  # the mean of the norms of the ranks' gradients
    same_losses: bool = True  # the reruns gave the losses that the ranks had
    batch_effects: set[str] = field(default_factory=set)

    def tolerance(self, dtypes: dict[str, torch.dtype], ranks: int, unordered: torch.dtype | None) -> Tolerance:
        """`unordered` is the half-precision dtype, if the run may sum in another order than the rerun."""
        # Each addition rounds once, and so does a division by anything but a power of two.
        roundings = ranks - 1 if math.log2(ranks).is_integer() else ranks
        absolute = {}
        for name, dtype in dtypes.items():
            limits, gradient = torch.finfo(dtype), self.gradients[name]
            absolute[name] = limits.eps / 2 * roundings * (norm(gradient) if ranks == 2 else self.magnitudes[name])
            if gradient is not None:
                absolute[name] += ranks * limits.smallest_normal * limits.eps * math.sqrt(parts(gradient)[-1].numel())
        if unordered is not None:
            return Tolerance(4 * torch.finfo(unordered).eps, torch.finfo(unordered).eps, absolute)
        return Tolerance(absolute=absolute, min_lost_row=1e-4 if torch.float16 in dtypes.values() else 0.0)


def average_ranks(
    replay: Replay,
    summaries: Sequence[RankSummary],
    names: Sequence[str],
    conditions: Conditions = SAME_AS_RUN,
    exact_checks: list[ExactCheck] | None = None,
) -> Average:
    mean, ranks = Average(dict.fromkeys(names), dict.fromkeys(names, 0.0)), len(summaries)
    for rank, summary in enumerate(summaries):
        if not summary.losses:
            raise NotApplicable("no call of backward() ends before the first update")
        rerun = replay.run(rank, GradientsOnly(backward_passes=len(summary.losses)), conditions, exact_checks)
        mean.batch_effects |= rerun.batch_effects
        mean.same_losses &= len(rerun.trace.losses) == len(summary.losses) and all(
            math.isclose(a, b, rel_tol=1e-6) for a, b in zip(rerun.trace.losses, summary.losses, strict=True)
        )
        with devices.current.suspended():
            for name in names:
                if (gradient := rerun.trace.backward.get(name)) is not None:
                    # DDP divides before it sums duplicates, and in half precision that decides how they round.
                    term = double(torch.div(gradient, ranks)) if gradient.is_sparse else double(gradient) / ranks
                    mean.gradients[name] = add(mean.gradients[name], term)
                    mean.magnitudes[name] += norm(term)
    return mean
