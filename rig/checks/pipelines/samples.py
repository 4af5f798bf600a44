"""Checks that the first and the last stage of a pipeline draw the same samples."""

from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.updates import PairedStep
from rig.store.events import Shuffled


class StageSampleCheck(JournalCheck):
    """The first stage gets the inputs and the last one the targets, each from its own loader."""

    family = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._compared = False

    def see(self, step: PairedStep) -> Outputs:
        passes = {(rank, (each.where, each.size)): each for rank, each in step.of(Shuffled)}
        for (first, sampler), ours in passes.items():
            if (last := self._last_of(first)) is None or (theirs := passes.get((last, sampler))) is None:
                continue
            self._compared = True
            yield Count()
            same_head = all(one == other for one, other in zip(ours.head, theirs.head, strict=False))
            if not same_head or (ours.shard, ours.seed) != (theirs.shard, theirs.seed):
                message = (
                    f"Rank {first} gives the pipeline its inputs, and rank {last} the targets, "
                    "but their samplers draw different samples."
                )
                # Without a DistributedSampler, the last stage may only count the batches.
                raw = RawFinding("data.inputs-differ", message, where=theirs.where, case="In a pipeline")
                yield self.at(last, theirs, raw if ours.shard else replace(raw, severity="warning"))

    def finish(self) -> Outputs:
        if not self._compared and any(self._last_of(rank) is not None for rank in self.ranks):
            yield Skip("whether the last stage's targets belong to the inputs", "no shuffled epoch was seen on both")

    def _last_of(self, first: int) -> int | None:
        """The rank with the last stage, if this one has only the first."""
        if 0 not in self.ranks[first].stages:
            return None
        pipeline = (rank for rank in self.ranks[first].model_parallel.get("pipeline", ()) if rank in self.ranks)
        last = max(pipeline, key=lambda rank: max(self.ranks[rank].stages, default=-1), default=first)
        return None if last == first else last
