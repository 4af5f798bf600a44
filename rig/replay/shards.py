"""Shard replay: each rank's batch in turn, with that rank's random state, and the mean of the gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from rig import virtual
from rig.replay.distance import HALF, Rule, norm, plus, wide
from rig.replay.exact_check import ExactCheck
from rig.replay.rank_summary import RankSummary
from rig.replay.replay import AS_THE_RUN, Conditions, NotApplicable, Replay, until_backward
from rig.replay.trace import Gradients


@dataclass
class Average:
    gradients: Gradients
    magnitudes: dict[str, float]  # the mean of the summands' norms
    losses: list[list[float]] = field(default_factory=list)
    quirks: dict[str, None] = field(default_factory=dict)


def average(
    replay: Replay,
    rank_summaries: Sequence[RankSummary],
    names: Sequence[str],
    conditions: Conditions = AS_THE_RUN,
    exact_checks: list[ExactCheck] | None = None,
) -> Average:
    mean = Average(dict.fromkeys(names), dict.fromkeys(names, 0.0))
    for rank, told in enumerate(rank_summaries):
        if not told.losses:
            raise NotApplicable("no call of backward() ends before the first update")
        made = replay.run(rank, until_backward(len(told.losses)), conditions, exact_checks)
        mean.losses.append(made.trace.losses)
        mean.quirks |= made.quirks
        with virtual.suspended():
            for name in names:
                if (gradient := made.trace.backward.get(name)) is not None:
                    # DDP divides before it sums duplicates, and in half precision that decides how they round.
                    share = wide(torch.div(gradient, len(rank_summaries)) if gradient.is_sparse else gradient)
                    share = share if gradient.is_sparse else share / len(rank_summaries)
                    mean.gradients[name] = plus(mean.gradients[name], share)
                    mean.magnitudes[name] += norm(share)
    return mean


def rule(mean: Average, dtypes: dict[str, torch.dtype], ranks: int, loosely: torch.dtype | None) -> Rule:
    """`loosely` is the dtype of sums whose order the replay cannot follow, if there are such."""
    extra = {}
    for name, dtype in dtypes.items():
        limits, size = torch.finfo(dtype), norm(gradient := mean.gradients[name])
        # Each addition rounds once, and so does a division by anything but a power of two.
        roundings = ranks - 1 if math.log2(ranks).is_integer() else ranks
        extra[name] = limits.eps / 2 * roundings * (size if ranks == 2 else mean.magnitudes[name])
        if gradient is not None:
            entries = gradient._values().numel() if gradient.is_sparse else gradient.numel()
            extra[name] += ranks * limits.smallest_normal * limits.eps * math.sqrt(entries)
    if loosely in HALF:
        eps = torch.finfo(loosely).eps
        return Rule(own=4 * eps, whole=eps, extra=extra)
    return Rule(extra=extra, least_row=1e-4 if torch.float16 in dtypes.values() else 0.0)


def reproduces(mean: Average, rank_summaries: Sequence[RankSummary]) -> bool:
    """Whether the replay's losses are those that the ranks had."""
    return all(
        len(own) == len(told.losses)
        and all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(own, told.losses, strict=True))
        for own, told in zip(mean.losses, rank_summaries, strict=True)
    )
