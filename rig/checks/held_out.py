"""Checks that no rank trains on samples that an evaluation holds out."""

from collections.abc import Iterator
from dataclasses import replace

from rig.checks.check import JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.passes import Read
from rig.report.wording import count, numbered
from rig.store import samples

_CODE = "data.trained-on-held-out"
_FEWEST_EQUAL = 3


class HeldOutCheck(JournalCheck):
    """To evaluate on training samples is common, so only a split that fails to separate the two is reported."""

    family = "data"

    def finish(self) -> Outputs:
        reads, first = self.context.passes.reads.values(), next(self.context.passes.epochs(), {})
        views = {(each.rank, each.begun.view) for each in reads if each.begun.trains}
        # Later epochs may belong to another fold.
        trained = [
            each
            for each in reads
            if each.begun.trains and (own := first.get(each.rank)) and own.begun.view == each.begun.view
        ]
        until = min(
            (each.begun.step for each in reads if each.begun.trains and not any(each is e for e in trained)),
            default=None,
        )
        for read in (each for each in reads if not each.begun.trains and each.rank in first):
            own = first[read.rank]
            same_loader = (read.rank, read.begun.view) in views and read.begun.pool == own.begun.pool
            if not same_loader and (until is None or read.begun.step < until):
                yield from self._compare(read, own, trained)

    def _compare(self, read: Read, own: Read, trained: list[Read]) -> Outputs:
        by_index = read.begun.dataset == own.begun.dataset and bool(read.begun.pool and own.begun.pool and read.indices)
        by_value = read.has_distinct_values and all(each.has_distinct_values and each.begun.sharded for each in trained)
        if not by_index and not by_value:
            yield Skip("whether evaluation samples were trained on", "neither indices nor values could be compared")
            return
        yield Count(len(self.ranks) > 1)
        found = [*(self._by_index(read, own, trained) if by_index else ())]
        for raw in found or (_by_value(read, trained) if by_value else ()):
            yield self.at(read.rank, own.begun, replace(raw, where=read.begun.where))

    def _by_index(self, read: Read, own: Read, trained: list[Read]) -> Iterator[RawFinding]:
        held_out, pool = set(read.begun.pool or ()), set(own.begun.pool or ())
        shared = self.context.passes.share_indices
        usable = [each for each in trained if each.rank == own.rank or shared([own, each])]
        leaked = {each.rank: found for each in usable if (found := set(read.indices).intersection(each.indices))}
        everything = set().union(*(each.begun.pool or () for each in usable))
        separated = held_out.isdisjoint(pool) and len(held_out) * samples.stride(read.begun.size or 0) < (
            read.begun.size or 0
        )
        if leaked and (separated or not (held_out <= everything or everything <= held_out)):
            number = count(len(set().union(*leaked.values())), "sample")
            message = f"{numbered('Rank', leaked)} trained on {number} that rank {read.rank} evaluates on."
            certain = separated and own.begun.sharded  # its own split keeps them apart, and another rank's does not
            yield RawFinding(_CODE, message, ranks=[*leaked], severity="error" if certain else None, subject="split")


def _by_value(read: Read, trained: list[Read]) -> Iterator[RawFinding]:
    """A rank that evaluates on the training set meets its own samples too."""
    leaked: dict[int, set[str]] = {}
    for each in trained:
        if found := set(read.fingerprints).intersection(each.fingerprints):
            leaked.setdefault(each.rank, set()).update(found)
    if read.rank not in leaked and len(equal := set().union(*leaked.values())) >= _FEWEST_EQUAL:
        message = (
            f"{numbered('Rank', leaked)} trained on {count(len(equal), 'sample')} that rank {read.rank} evaluates on."
        )
        yield RawFinding(_CODE, message, ranks=[*leaked], subject="split")
