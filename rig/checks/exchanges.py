"""Checks the gradients that pass through the script's own all-to-alls and all-reduces of activations."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rig.checks import sketches
from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.sketches import Vector
from rig.checks.updates import PairedStep
from rig.report.wording import numbered
from rig.store.events import Exchanged, ExchangedTensor, SumGradient

_LEAST_TOLERANCE = 1e-4
_FLOATS = ("float64", "float32", "float16", "bfloat16")
_WHAT = "the gradients through some all-to-alls"


class ExchangeCheck(JournalCheck):
    family = "reduction"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._any_exchange = False

    def see(self, step: PairedStep) -> Outputs:
        exchanges: dict[tuple[tuple[int, ...], int], dict[int, Exchanged]] = defaultdict(dict)
        for rank, exchanged in step.of(Exchanged):
            exchanges[exchanged.ranks, exchanged.index][rank] = exchanged
            self._any_exchange = True
        for (ranks, _), by_rank in exchanges.items():
            if len(by_rank) < len(ranks):
                yield Skip(_WHAT, "not every rank recorded them")
            else:
                yield from self._check_transpose(by_rank)
        sums: dict[tuple[int, ...], dict[int, list[SumGradient]]] = defaultdict(lambda: defaultdict(list))
        for rank, summed in step.of(SumGradient):
            if any(each.ranks == summed.ranks for each in self.ranks[rank].followed.shards):  # the loss uses a sum
                sums[summed.ranks][rank].append(summed)
        for ranks, made in sums.items():
            if self._have_drifted(ranks, step):
                yield Skip("the gradients of all-reduced activations", "the ranks' copies of some weights differ")
            elif len(made) == len(ranks) and len(set(map(len, made.values()))) == 1:
                yield from self._check_sums(ranks, list(zip(*(made[rank] for rank in ranks), strict=True)))
            else:
                yield Skip("the gradients of some all-reduced activations", "not every rank recorded them")

    def finish(self) -> Outputs:
        copies = self.context.copies
        kinds = {e.how for name, ranks in copies.starts.items() for rank in ranks for e in copies.regions(name, rank)}
        if "all-to-all" in kinds and not self._any_exchange:
            yield Skip(
                "the gradients through the script's all-to-alls", "no autograd Function was seen to make one twice"
            )
        if kinds and not self.plan.parity:
            yield Skip("whether shards made by hand get the whole model's gradients", "only `rig check` can tell")

    def _check_transpose(self, by_rank: dict[int, Exchanged]) -> Outputs:
        """Each value's gradient must return to the place that the value came from."""
        inputs = [each for event in by_rank.values() for each in event.inputs]
        outputs = [each for event in by_rank.values() for each in event.outputs]
        dtypes = {each.dtype for each in (*inputs, *outputs)}.union(*(event.dtypes for event in by_rank.values()))
        if _contents(inputs) != _contents(outputs) or not dtypes.issubset(_FLOATS):
            yield Skip(_WHAT, "their Functions also compute or quantise")
            return
        if (returned := _total(inputs)) is None or (sent := _total(outputs)) is None or not sent.norm:
            return  # the gradient check, or GradScaler, handles a gradient that is not finite
        yield Count()
        tolerance = max(_LEAST_TOLERANCE, 6 * max(map(sketches.roundoff, dtypes))) * sent.norm
        tolerance += 4 * sketches.HALF_UNDERFLOW * math.sqrt(_contents(inputs)[0]) * ("float16" in dtypes)
        factors = (1, 1 / len(by_rank), 1 / len(self.ranks))  # the script may average here
        if any(returned.distance(sent, factor) <= tolerance for factor in factors):
            return
        scale, mild = returned.multiple_of(sent, tolerance), False
        what = "does not return each gradient to the rank and place that its value came from"
        if not returned.norm:
            what = "returns zeros for the gradients that it gets"
        elif scale is not None and math.isclose(returned.norm, abs(scale) * sent.norm, rel_tol=0.05):
            what, mild = f"multiplies the gradients by {scale:.3g}", scale > 0
        single = None if scale else _only_wrong(by_rank, returned, sent, factors, tolerance)
        rank, names = single or (min(by_rank), [name for each in inputs for name in each.parameters])
        message = f"The backward pass of an all-to-all among {numbered('rank', by_rank)} {what}."
        if names:
            message += f" That changes the gradient of {names[0]}{'' if single else ', and of all else before it'}."
        raw = RawFinding(
            "reduction.not-the-transpose",
            message,
            next(iter(names), None),
            [rank] if single else sorted(by_rank),
            where=by_rank[rank].where,
            severity="warning" if mild else None,
        )
        yield self.at(rank, by_rank[rank], raw)

    def _have_drifted(self, ranks: tuple[int, ...], step: PairedStep) -> bool:
        """The step family then names the cause."""
        copied = (
            each for name, each in step.updates.items() if {*ranks} <= {*(self.context.copies.of(name, ranks[0]) or ())}
        )
        return any(len({each[rank][0].before.swept for rank in ranks if rank in each}) > 1 for each in copied)

    def _check_sums(self, ranks: tuple[int, ...], sums: Sequence[Sequence[SumGradient]]) -> Outputs:
        """They are in the order of the backward pass, so the first that differs is next to the cause."""
        for first, *rest in sums:
            ours, theirs = Vector.of(first.sketch), [Vector.of(each.sketch) for each in rest]
            if ours is None or None in theirs:
                return
            yield Count()
            relative = max(_LEAST_TOLERANCE, 8 * sketches.roundoff(first.dtype))
            pairs = ((rank, each) for rank, each in zip(ranks[1:], theirs, strict=True) if each)
            if others := [rank for rank, each in pairs if ours.distance(each) > relative * max(ours.norm, each.norm)]:
                name = next(iter(first.parameters), None)
                message = (
                    f"{numbered('Rank', ranks)} all-reduce an activation, and each passes on only its own gradient of "
                    f"the sum. That differs on {numbered('rank', others)} from rank {ranks[0]}'s, so "
                    f"{name or 'what comes before it'} gets only a part of its gradient."
                )
                parallel = {*ranks} <= {*self.context.copies.tensor_group(ranks[0])}
                raw = RawFinding(
                    "reduction.partial-gradient",
                    message,
                    name,
                    others,
                    where=first.where,
                    severity=None if parallel else "warning",
                )
                yield self.at(others[0], first, raw)
                return


def _contents(tensors: Sequence[ExchangedTensor]) -> tuple[int, int]:
    return sum(each.size for each in tensors), sum(each.checksum for each in tensors)


def _total(tensors: Sequence[ExchangedTensor]) -> Vector | None:
    vectors = [vector for each in tensors if (vector := Vector.of(each.gradient))]
    return sketches.whole(vectors) if len(vectors) == len(tensors) > 0 else None


def _only_wrong(
    by_rank: dict[int, Exchanged], returned: Vector, sent: Vector, factors: Sequence[float], tolerance: float
) -> tuple[int, list[str]] | None:
    """The rank and parameters of the one input whose gradient is lost, or is scaled unlike the others'."""

    def suspects() -> Iterator[tuple[int, list[str]]]:
        errors = [sketches.whole([returned, sent.times(-factor)]) for factor in factors]
        for rank, event in by_rank.items():
            for each in event.inputs:
                own = Vector.of(each.gradient)
                if own and (not own.norm or any(error.multiple_of(own, tolerance) for error in errors)):
                    yield rank, each.parameters

    found = list(suspects())
    return found[0] if len(found) == 1 else None
