"""Checks that each reduced gradient is the mean of the ranks' local gradients.

One rule covers replicas and shards: average over the ranks that have the same part, add over the parts, and compare
before with after.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from rig.checks import shares, sketches
from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.explanations import meaning
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.sketches import Vector
from rig.checks.steady.condition import Condition, Windows
from rig.checks.steady.reductions import Reductions
from rig.checks.updates import PairedStep
from rig.errors import UsageError
from rig.store.events import Aliased, Loss, Reduced, Reduction, Sketch
from rig.store.parity import ParityResult

_MOST_STEPS_OPEN = 8  # steps for which a reduction may wait for another rank's record of it

_Key = tuple[str, tuple[int, ...], int]  # a name, which of its reductions, and the number of its group


class ReductionCheck(JournalCheck):
    family = "reduction"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._open: dict[_Key, dict[int, tuple[Reduced, Reduction]]] = {}
        self._rightly_summed: set[str] = set()
        self._divided = False
        self._reported: set[tuple[str, str]] = set()  # what reduced the gradient, and its name
        self._everyone = tuple(self.ranks)
        self._groups: list[tuple[int, ...]] = []
        self._numbers: dict[tuple[int, ...], int] = {}
        self._numbered: dict[int, int] = {}  # by the id of a group, since to hash one takes a time for each rank

    def see(self, step: PairedStep) -> Outputs:
        self._numbered.clear()
        divisors = [loss.divisor for rank, loss in step.of(Loss) if rank == 0]
        self._divided = bool(divisors) and set(divisors) == {len(self.ranks) * len(divisors)}
        for rank, update in step.each_update():
            if update.before.unreduced:
                name, begun = update.before.name, update.event
                message = f"{begun.optimizer} stepped while FSDP held a gradient of {name} that it had not reduced."
                yield self.at(rank, begun, RawFinding("reduction.too-late", message, name, where=begun.where))
        for rank, aliased in step.of(Aliased):
            table = self.ranks[rank].tensors.get(aliased.name)
            message = f"DDP divides the sparse gradient of {aliased.name} in place, and other layers share its values."
            yield self.at(
                rank,
                aliased,
                RawFinding("reduction.shared-values", message, aliased.name, where=table.where if table else None),
            )
        for rank, event in step.of(Reduced):
            for gradient in event.gradients:
                key = self._key(rank, event, gradient.name)
                records = self._open.setdefault(key, {})
                records[rank] = (event, gradient)
                if len(records) == len(self._groups[key[2]]):
                    del self._open[key]
                    yield from self._compare(event, records)
        for key, records in list(self._open.items()):
            if next(iter(records.values()))[0].step < step.number - _MOST_STEPS_OPEN:
                yield self._drop(key)

    def is_steady(self, step: PairedStep) -> bool:
        return not self._open

    def conditions(self, windows: Windows) -> list[Condition]:
        self._numbered.clear()
        return [Reductions(windows, self._key, self._reported)]

    def _key(self, rank: int, event: Reduced, name: str) -> _Key:
        state = self.ranks[rank]
        if event.by == "hand":
            return name, (event.step,), self._number(self.context.copies.of(name, rank) or self._everyone)
        if name in state.shardings:
            return name, (event.step, event.index), self._number(state.shardings[name].ranks)
        return name, (event.index,), self._number(state.groups.get(name, self._everyone))

    def _number(self, group: tuple[int, ...]) -> int:
        if (number := self._numbered.get(id(group))) is None:
            number = self._numbered[id(group)] = self._numbers.setdefault(group, len(self._groups))
            self._groups += [group] * (number == len(self._groups))
        return number

    def finish(self) -> Outputs:
        if len(self.ranks) == 1:
            yield Skip("any step", "there is one process")
        for key in list(self._open) if self.context.finished else ():
            yield self._drop(key)

    def _drop(self, key: _Key) -> Skip:
        del self._open[key]
        return Skip(f"some reductions of {key[0]}", "not every rank recorded them")

    def _compare(self, event: Reduced, records: dict[int, tuple[Reduced, Reduction]]) -> Outputs:
        gradients = [gradient for _, gradient in records.values()]
        local = _by_part((gradient.local_part, gradient.local) for gradient in gradients)
        reduced = _by_part((gradient.reduced_part, gradient.reduced) for gradient in gradients)
        if len(gradients) == 1 or local is None or reduced is None:
            return  # the gradient check, or GradScaler, handles a gradient that is not finite
        if len({each.share for each in gradients}) > 1:
            yield shares.UNEQUAL
            return
        first, ranks = max(gradients, key=lambda each: sketches.roundoff(each.dtype)), max(map(len, local))
        wanted = sketches.whole([sketches.mean(part) for part in local]).times(first.factor)
        got = sketches.whole([part[0] for part in reduced])
        if first.factor != 1:
            yield Skip(
                f"the divisor of {event.by}'s gradients", "the script sets it, and only parity can tell if it fits"
            )
        repeats = max(1, *(each.repeats for each in gradients))
        relative = sketches.relative_tolerance(first.dtype, ranks, repeats)
        if relative > sketches.MOST_TOLERANCE:
            terms = f"{ranks} ranks' gradients" if ranks >= repeats / 2 else "so many repeats of a row"
            what = first.name + ", but for a factor of the world size" * (2.5 * math.sqrt(repeats) < ranks)
            yield Skip(what, f"{first.dtype} cannot sum {terms} reliably")
            if (factor := _world_size_factor(got, wanted, ranks, repeats)) is not None:
                yield self._report(event, records, f"about {factor:.3g} x the mean of the ranks' local gradients")
            return
        largest = max(wanted.norm, got.norm)
        tolerance = float(sketches.tolerance(first.dtype, ranks, repeats, float(first.size), wanted.norm, largest))
        if not _are_alike(reduced, tolerance):
            if event.by != "hand":
                yield Skip("gradients that differ by rank", "they were not reduced; see the step family")
            return
        scale = got.multiple_of(wanted, tolerance)
        if (error := got.distance(wanted)) <= tolerance:
            if not largest and first.share is not None:
                yield Count()  # the share has no row with a gradient
            elif event.by == "hand" and _are_alike(local, tolerance) and _keeps_parts(gradients):
                yield Skip("gradients outside DDP that were equal on all ranks", "a reduction would not have shown")
            else:
                yield Count()
        elif event.by == "hand" and scale is not None and self._sums_terms(records, scale, tolerance):
            yield Count()
        elif event.by == "hand" and scale is None and ranks == 1 and _keeps_parts(gradients):
            yield Skip("changes to the gradients of shards after backward", "no other rank holds the same shard")
        elif event.by == "hand" and scale is not None and not meaning(scale, len(gradients), max(1e-4, relative)):
            yield Skip("the scale of gradients reduced by hand", "it was changed before the update, as by clipping")
        elif event.by == "hand" and scale is not None and self._is_rightly_summed(first.name, event.step, scale):
            yield Count()
        elif event.by == "hand" and scale is not None and self._divided and math.isclose(scale, ranks, rel_tol=0.01):
            yield Skip("the scale of gradients summed by hand", "the loss is divided by the world size")
        else:
            yield Count()
            what = f"off the mean of the ranks' local gradients by {error:.3g}; rounding explains {tolerance:.3g}"
            if scale is not None:
                what = f"{scale:.3g} x the mean of the ranks' local gradients{meaning(scale, ranks)}"
            raw = self._report(event, records, what)
            summed = event.by == "TorchRec" and scale is not None and math.isclose(scale, ranks, rel_tol=0.01)
            yield replace(raw, severity="warning", case="If TorchRec sums") if summed else raw

    def _sums_terms(self, records: dict[int, tuple[Reduced, Reduction]], scale: float, tolerance: float) -> bool:
        """Ranks that share their samples each have a term of the gradient, unless they all have the same."""
        terms = [records[rank][1] for rank in self.context.copies.sharers(min(records)) if rank in records]
        local = _by_part((each.local_part, each.local) for each in terms) or []
        return math.isclose(scale, len(terms), rel_tol=0.01) and not _are_alike(local, tolerance)

    def _is_rightly_summed(self, name: str, step: int, scale: float) -> bool:
        """A sum is right if the loss was already divided by the world size. Only parity can show that."""
        if not math.isclose(scale, len(self.ranks), rel_tol=0.01):
            return False
        if self._parity is not None and self._parity.gradients_matched(step):
            self._rightly_summed.add(name)  # for the steps after those that parity compared
        return name in self._rightly_summed

    @cached_property
    def _parity(self) -> ParityResult | None:
        """A result for another world size says nothing about the factor at this one."""
        try:
            result = self.context.run.parity()
        except UsageError:
            return None
        return result if self.plan.parity and result.world_size == len(self.ranks) else None

    def _report(self, event: Reduced, records: dict[int, tuple[Reduced, Reduction]], what: str) -> RawFinding:
        first, gradient = records[min(records)]
        message = f"Reduced by {event.by}, the gradient of {gradient.name} is {what}."
        if event.by != "TorchRec":  # whose warning can yet become an error
            self._reported.add((event.by, gradient.name))
        raw = RawFinding("reduction.not-the-mean", message, gradient.name, sorted(records))
        if event.by in ("hand", "a communication hook"):
            raw = replace(raw, severity="warning", case="By hand or in a communication hook", independent=True)
        elif event.by == "TorchRec":
            raw = replace(raw, case="With TorchRec")
        return self.at(min(records), first, raw)


def _by_part(found: Iterable[tuple[str, Sketch]]) -> list[list[Vector]] | None:
    """For each part of a tensor, the sketches of the ranks that have it. `None` if any is not finite."""
    parts: dict[str, list[Vector]] = defaultdict(list)
    for part, sketch in found:
        if (vector := Vector.of(sketch)) is None:
            return None
        parts[part].append(vector)
    return list(parts.values())


def _are_alike(parts: list[list[Vector]], tolerance: float) -> bool:
    return all(part[0].distance(other) <= tolerance for part in parts for other in part[1:])


def _keeps_parts(gradients: list[Reduction]) -> bool:
    return all(gradient.local_part == gradient.reduced_part for gradient in gradients)


def _world_size_factor(got: Vector, wanted: Vector, ranks: int, repeats: int) -> float | None:
    """A factor that no rounding explains. A rounded sum is at most twice its terms' magnitudes, but can lose terms."""
    if got.norm > 2.5 * math.sqrt(repeats) * wanted.norm:
        return got.multiple_of(wanted, math.inf)
    scale = got.multiple_of(wanted, sketches.MOST_TOLERANCE * got.norm)
    divided_twice = scale is not None and ranks > 8 * repeats and 0.5 < scale * ranks < 2
    return scale if divided_twice else None
