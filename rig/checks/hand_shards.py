"""Checks that the shards which a script has made itself are all updated, and the parts of one layer in the same way."""

from collections.abc import Iterator
from dataclasses import replace

from rig.checks import differences
from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding
from rig.checks.updates import PairedStep, Update
from rig.report.wording import numbered
from rig.store.events import HandShards


class HandShardCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first: dict[str, RawFinding] = {}  # by code

    def see(self, step: PairedStep) -> Outputs:
        copies = self.context.copies
        for name, by_rank in step.updates.items() if any(each.followed.shards for each in self.ranks.values()) else ():
            for region in {(e.how, e.ranks): e for rank in by_rank for e in copies.regions(name, rank)}.values():
                yield Count()
                for raw in self._compare(name, region, by_rank, step):
                    first = self._first.setdefault(raw.code, raw)
                    yield raw if first.key == raw.key else replace(raw, cause=first)

    def _compare(
        self, name: str, region: HandShards, by_rank: dict[int, list[Update]], step: PairedStep
    ) -> Iterator[RawFinding]:
        """Tables and experts that only share a name may have different settings, and need not all have gradients."""
        copies = self.context.copies
        holders = (rank for rank in region.ranks if rank in copies.starts.get(name, by_rank) and rank in step.completed)
        made = {rank: by_rank.get(rank, []) for rank in holders if copies.regions(name, rank)}
        most = max(made.values(), key=len, default=[])
        if fewer := [rank for rank, updates in made.items() if len(updates) < len(most)]:
            others = numbered("rank", made.keys() - set(fewer))
            message = f"{numbered('Rank', fewer)} skipped an update of its shard of {name} that {others} made."
            raw = RawFinding("step.skipped", message, name, fewer, where=most[-1].event.where)
            yield self.at(fewer[0], most[-1].event, raw)
        elif region.how == "tensor" and region.same_input:
            for index in range(len(most)):
                updates = {rank: each[index] for rank, each in made.items()}
                for raw in differences.between_shards(name, updates, self.ranks[min(updates)]):
                    event = updates[raw.ranks[0]].event
                    yield self.at(raw.ranks[0], event, replace(raw, where=event.where))
