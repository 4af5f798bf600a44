"""Checks that the ranks put the gradients of the same parameters into each reduce-scatter."""

from collections import defaultdict

from rig.checks.check import JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding
from rig.checks.ranks import split_by_majority
from rig.checks.updates import PairedStep
from rig.report.wording import listed, numbered
from rig.store.events import Packed


class PackingCheck(JournalCheck):
    """A collective compares only sizes, so different gradients of one size are averaged without any exception."""

    family = "reduction"

    def see(self, step: PairedStep) -> Outputs:
        groups: dict[object, dict[int, list[Packed]]] = defaultdict(lambda: defaultdict(list))
        for rank, packed in step.of(Packed):
            groups[packed.group or packed.ranks][rank].append(packed)
        for by_rank in groups.values():
            for events in zip(*by_rank.values(), strict=False) if len(by_rank) > 1 else ():
                yield Count()
                packs = dict(zip(by_rank, events, strict=True))
                agreeing, others = split_by_majority({rank: tuple(each.names) for rank, each in packs.items()})
                if others:
                    yield self.at(others[0], packs[others[0]], _mixed(packs, agreeing, others))
                    break


def _mixed(packs: dict[int, Packed], agreeing: list[int], others: list[int]) -> RawFinding:
    usual, odd = packs[agreeing[0]].names, packs[others[0]].names
    missing, extra = [name for name in usual if name not in odd], [name for name in odd if name not in usual]
    here, there = (listed(names) if names else "nothing more" for names in (extra, missing))
    message = (
        f"The ranks reduce different gradients together. {numbered('Rank', others)} sent {here}, "
        f"where {numbered('rank', agreeing)} sent {there}."
    )
    return RawFinding(
        "reduction.different-parameters", message, (missing or extra or usual)[0], others, subject="packing"
    )
