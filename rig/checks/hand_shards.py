"""Checks that the shards which a script has made itself are all updated, and the parts of one layer in the same way."""

from collections.abc import Iterator
from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding
from rig.checks.shards import compare_shard_updates
from rig.checks.updates import PairedStep, Update
from rig.report.wording import numbered
from rig.store.events import Followed, HandShards, Reduced, Restored


class HandShardCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first: dict[str, RawFinding] = {}  # by code
        self._restored: dict[tuple[int, str, str], Restored] = {}  # by rank, what was loaded, and name
        self._differed: set[tuple[str, tuple[int, ...]]] = set()  # the shards whose weights have, with their ranks

    def see(self, step: PairedStep) -> Outputs:
        if not any(state.followed.shards for state in self.ranks.values()):
            return
        found = [*self._find_averaged(step), *self._find_averaged_experts(step)]
        self._restored.update({(rank, e.what, name): e for rank, e in step.of(Restored) for name in e.names})
        for name, by_rank in step.updates.items():
            regions = {(each.how, each.ranks): each for r in by_rank for each in self.context.copies.regions(name, r)}
            for region in regions.values():
                yield Count()
                found += self._compare(name, region, by_rank, step)
                found += self._compare_loads(name, region, by_rank)
        for raw in found:
            first = self._first.setdefault(raw.code, raw)
            yield raw if first.key == raw.key else replace(raw, cause=first)

    def _find_averaged(self, step: PairedStep) -> Iterator[RawFinding]:
        """Copies of a layer may add up their results for different inputs, but then their gradients differ."""
        reduced = [(rank, event) for rank, event in step.of(Reduced) if event.by != "hand"]
        local = {(rank, each.name): tuple(each.local) for rank, event in reduced for each in event.gradients}
        for rank, event in reduced:
            state = self.ranks[rank]
            for shards in (e for e in state.followed.shards if e.same_input and e.closed and e.ranks[0] == rank):
                for name in (name for name in shards.names if any(local.get((rank, name), ()))):
                    alike = {local.get((each, name)) for each in shards.ranks} == {local[rank, name]}
                    if alike and name not in state.shardings and {*shards.ranks} <= {*state.groups.get(name, ())}:
                        message = (
                            f"{numbered('Rank', shards.ranks)} are a tensor-parallel group, and DDP gives them all the "
                            f"same shard of {name}."
                        )
                        yield self.at(rank, event, RawFinding("step.shards-averaged", message, name, shards.ranks))

    def _find_averaged_experts(self, step: PairedStep) -> Iterator[RawFinding]:
        """Sequence-parallel attention has no matrix between its all-to-alls, but may have a norm."""
        for rank, followed in step.of(Followed):
            state = self.ranks[rank]
            own = (each for each in followed.shards if each.ranks[0] == rank)
            for shards in (each for each in own if each.how == "all-to-all" and not each.doubtful):
                for name in (name for name in shards.names if name in state.tensors and name not in state.shardings):
                    if len(state.tensors[name].shape) > 1 and self.context.copies.averaged_over(shards, name, rank):
                        message = (
                            f"An all-to-all divides the work of {name} among {numbered('rank', shards.ranks)}, "
                            "yet they average its gradient as that of one copy."
                        )
                        raw = RawFinding("step.shards-averaged", message, name, shards.ranks, severity="warning")
                        yield self.at(rank, followed, replace(raw, case="Behind an all-to-all"))

    def _compare_loads(self, name: str, region: HandShards, by_rank: dict[int, list[Update]]) -> Iterator[RawFinding]:
        """New experts may all start from one layer's weights, so it must be a resume."""
        firsts = {rank: made[0] for rank, made in by_rank.items() if rank in region.ranks}
        first, *others = firsts
        resumed = (name, region.ranks) in self._differed or (first, "state", name) in self._restored
        if differ := len({each.before.swept for each in firsts.values()}) > 1:
            self._differed.add((name, region.ranks))
        if (load := self._restored.get((first, "weights", name))) is None or load.time > firsts[first].event.time:
            return
        del self._restored[first, "weights", name]
        tensor = self.ranks[first].tensors.get(name)
        if others and resumed and not differ and tensor is not None and len(tensor.shape) > 1:
            message = f"After the load, the shard of {name} on {numbered('rank', others)} is that of rank {first}."
            raw = RawFinding("step.lost-on-resume", message, name, others, case="If ranks load the same part")
            yield self.at(first, firsts[first].event, replace(raw, where=load.where))

    def _compare(
        self, name: str, region: HandShards, by_rank: dict[int, list[Update]], step: PairedStep
    ) -> Iterator[RawFinding]:
        """Tables and experts that only share a name may have different settings, and need not all have gradients."""
        copies = self.context.copies
        holders = (rank for rank in region.ranks if rank in copies.starts.get(name, by_rank) and rank in step.completed)
        made = {rank: by_rank.get(rank, []) for rank in holders if copies.regions(name, rank)}
        return compare_shard_updates(self, name, made, settings=region.how == "tensor" and region.same_input)
