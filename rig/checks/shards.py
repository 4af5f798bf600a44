"""Checks what must hold between the shards of a parameter. Replicas of one shard are compared in `agreement`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from rig.checks import differences, sketches
from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.ranks import split_by_majority
from rig.checks.sketches import Vector
from rig.checks.steady.condition import Condition, Windows
from rig.checks.steady.factors import Factors
from rig.checks.updates import PairedStep, Update
from rig.report.wording import numbered
from rig.store.events import LASTING_STEPS, Inventory, OldWeights, Reduction, Rescaled

WITHOUT_WRAPPER = "With stages, or shards made by hand"
_Factors = dict[int, dict[str, float | None]]  # by rank and name; None: no factor explains the change


class ShardCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first: dict[str, RawFinding] = {}  # by code
        self._proven: set[str] = set()  # the codes of its errors
        self._doubts: dict[str | None, tuple[RawFinding, int]] = {}  # by name: the first of a streak, and its last step

    def see(self, step: PairedStep) -> Outputs:
        for raw in (*self._compare_shapes(step), *self._compare_factors(step), *self._compare_updates(step)):
            if isinstance(raw, Skip):
                yield raw
                continue
            first = self._first.setdefault(raw.code, raw)
            self._proven.update([raw.code] * (raw.level == "error"))
            yield raw if first is raw else replace(raw, cause=first)
        for rank, old in step.of(OldWeights):
            message = f"The forward pass used {old.name} as FSDP had gathered it before the last update."
            yield self.at(rank, old, RawFinding("step.old-weights", message, old.name, where=old.where))
        yield Count(sum(len(event.gradients) for _, event in step.of(Rescaled)))

    def conditions(self, windows: Windows) -> list[Condition]:
        return [] if "step.shards-scaled-unequally" in self._proven else [Factors(windows)]

    def _compare_shapes(self, step: PairedStep) -> Iterator[RawFinding]:
        shapes: dict[tuple[str, int], dict[int, tuple[int, ...]]] = defaultdict(dict)
        inventories = dict(step.of(Inventory))
        for rank, inventory in inventories.items():
            known = {tensor.name: tensor.shape for tensor in inventory.tensors}
            for sharding in inventory.shardings:
                for name in sharding.boxes if sharding.ranks and sharding.by != "hand" else ():
                    shapes[name, sharding.ranks[0]][rank] = known[name]
        for (name, _), by_rank in shapes.items():
            agreeing, others = split_by_majority(by_rank)
            if others:
                message = (
                    f"The whole of {name} has the shape {list(by_rank[others[0]])} on {numbered('rank', others)}, "
                    f"and {list(by_rank[agreeing[0]])} on {numbered('rank', agreeing)}."
                )
                yield self.at(
                    others[0], inventories[others[0]], RawFinding("step.shapes-differ", message, name, others)
                )

    def _compare_updates(self, step: PairedStep) -> Iterator[RawFinding]:
        for name, by_rank in step.updates.items():
            if name not in self.ranks[next(iter(by_rank))].shardings:
                continue
            seen: set[int] = set()
            for rank in by_rank:
                sharding = self.ranks[rank].shardings.get(name)
                if rank not in seen and sharding is not None and len(sharding.ranks) > len(sharding.replicas):
                    seen.update(sharding.ranks)
                    holders = [each for each in sharding.ranks if each in self.ranks and self.ranks[each].holds(name)]
                    made = {each: by_rank.get(each, []) for each in holders if each in step.completed}
                    applied = {each: [u for u in updates if u.before.gradient] for each, updates in made.items()}
                    yield from compare_shard_updates(self, name, applied, case="With shards")

    def _compare_factors(self, step: PairedStep) -> Iterator[RawFinding | Skip]:
        """Clipping and unscaling must multiply all shards of a gradient by one factor."""
        groups: dict[tuple[str, tuple[int, ...]], _Factors] = defaultdict(lambda: defaultdict(dict))
        events, tolerance = dict(step.of(Rescaled)), sketches.LEAST_FACTOR_TOLERANCE
        for rank, event in step.of(Rescaled):
            for gradient in event.gradients:
                if _shows_factor(gradient) and (group := self._group_of(gradient.name, rank)):
                    groups[group][rank].setdefault(gradient.name, _factor(gradient))
                    tolerance = max(tolerance, _tolerance(gradient))
        for (how, _), factors in groups.items():
            for raw in _unequal_factors(factors, 4 * tolerance):
                event = events[rank := raw.ranks[0]]
                if raw.severity and any(e.name == raw.tensor and e.share is not None for e in event.gradients):
                    # A share may have one row with a gradient, and then clipping each row looks like one factor.
                    first, last = self._doubts.get(raw.tensor, (None, 0))
                    if first is None or last < step.number - 1:
                        first = self.at(rank, event, replace(raw, where=event.where))
                    self._doubts[raw.tensor] = first, step.number
                    yield Skip(f"the factors of the shards of {raw.tensor}", "light mode read too few rows to tell")
                    if how == "wrapper" and step.number + 1 - (first.step or 0) == LASTING_STEPS:  # in every share
                        yield first
                elif how == "wrapper":
                    yield self.at(rank, event, replace(raw, where=event.where))
                elif how == "tensor" or not raw.severity or raw.tensor not in self.ranks[rank].followed.tables:
                    # Behind an all-to-all, each rank may have whole tables or experts, and clip each by its own norm.
                    severity = raw.severity if how == "tensor" else "warning"
                    yield self.at(rank, event, replace(raw, where=event.where, case=WITHOUT_WRAPPER, severity=severity))

    def _group_of(self, name: str, rank: int) -> tuple[str, tuple[int, ...]] | None:
        """What has divided the parameter, and a key of the ranks that hold its shards."""
        if sharding := self.ranks[rank].shardings.get(name):
            return "wrapper", sharding.ranks[:1]
        return next(((each.how, each.ranks) for each in self.context.copies.regions(name, rank)), None)


def compare_shard_updates(
    check: JournalCheck, name: str, made: Mapping[int, list[Update]], *, case: str | None = None, settings: bool = True
) -> Iterator[RawFinding]:
    """Every rank must update its shard equally often, and with `settings` also in the same way."""
    most = max(made.values(), key=len, default=[])
    if fewer := [rank for rank, updates in made.items() if len(updates) < len(most)]:
        others = numbered("rank", made.keys() - set(fewer))
        message = f"{numbered('Rank', fewer)} skipped an update of its shard of {name} that {others} made."
        raw = RawFinding("step.skipped", message, name, fewer, where=most[-1].event.where, case=case)
        yield check.at(fewer[0], most[-1].event, raw)
    elif settings:
        for index in range(len(most)):
            updates = {rank: each[index] for rank, each in made.items()}
            for raw in differences.between_shards(name, updates, check.ranks[min(updates)]):
                event = updates[raw.ranks[0]].event
                yield check.at(raw.ranks[0], event, replace(raw, where=event.where))


def common_factor(gradients: list[Reduction]) -> tuple[float, float] | None:
    """The one factor by which all these gradients were multiplied, if there is one, with its relative tolerance."""
    telling = [each for each in gradients if _shows_factor(each)]
    factors = [factor for each in telling if (factor := _factor(each)) is not None]
    if not factors or len(factors) < len(telling):
        return None
    tolerance = 4 * max(map(_tolerance, telling))
    return (factors[0], tolerance) if math.isclose(min(factors), max(factors), rel_tol=tolerance) else None


def _shows_factor(gradient: Reduction) -> bool:
    """Any change of a single value is a factor."""
    before = Vector.of(gradient.local)
    if not (before and before.norm and gradient.size > 1 and Vector.of(gradient.reduced)):
        return False
    return before.distance(before, 0) >= sketches.least_projection(gradient.dtype) * before.norm


def _tolerance(gradient: Reduction) -> float:
    return sketches.factor_tolerance(gradient.dtype)


def _factor(gradient: Reduction) -> float | None:
    before, after = Vector.of(gradient.local), Vector.of(gradient.reduced)
    assert before is not None
    assert after is not None
    return after.multiple_of(before, _tolerance(gradient) * after.norm)


def _unequal_factors(factors: _Factors, tolerance: float) -> Iterator[RawFinding]:
    """It is certain if each rank used one factor for all its shards. Otherwise each row may have its own factor."""

    def are_equal(values: list[float | None]) -> bool:
        known = [each for each in values if each is not None]
        return len(known) == len(values) and math.isclose(min(known), max(known), rel_tol=tolerance)

    # Under FSDP1 a rank may hold only a part of one table. Another rank must then show that it scaled all it has.
    several = [own for own in factors.values() if len(own) > 1]
    shown = len(several) == len(factors) or any(not are_equal([*own.values(), 1.0]) for own in several)
    certain = shown and all(are_equal(list(own.values())) for own in factors.values())
    compared = [
        (name, {rank: own[name] for rank, own in factors.items() if name in own})
        for name in dict.fromkeys(name for own in factors.values() for name in own)
    ]
    if certain:  # the ranks may hold no parameter in common
        compared.append((compared[0][0], {rank: next(iter(own.values())) for rank, own in factors.items()}))
    for name, by_rank in compared:
        known = {rank: each for rank, each in by_rank.items() if each is not None}
        if len(known) == len(by_rank) and not are_equal(list(known.values())):
            low, high = min(known, key=known.__getitem__), max(known, key=known.__getitem__)
            message = (
                f"Between backward and the update, the shards' gradients were multiplied by different factors: "
                f"{known[low]:.4g} on rank {low}, and {known[high]:.4g} on rank {high}."
            )
            raw = RawFinding("step.shards-scaled-unequally", message, name, sorted({low, high}))
            yield raw if certain else replace(raw, severity="warning")
            return
