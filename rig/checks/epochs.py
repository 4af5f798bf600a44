"""Checks that an epoch gives each sample to one rank, once."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from rig.checks.check import JournalCheck, Outputs
from rig.checks.exceptions import timed_out
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.passes import Read
from rig.report.wording import count, numbered
from rig.store import samples
from rig.store.report import Severity

_FEWEST_EQUAL, _LEAST_SHARE = 4, 0.2  # of samples with equal values, before that counts as an overlap
_MOST_COVERED = 0.75  # a batch sampler may drop more than its last batch, as one that makes buckets does


class EpochCheck(JournalCheck):
    family = "data"

    def finish(self) -> Outputs:
        copies = self.context.copies
        data_ranks = [rank for rank in self.ranks if copies.sharers(rank)[0] == rank]
        epochs = list(self.context.passes.epochs())
        if not epochs and len(data_ranks) > 1:
            yield Skip("overlap and coverage of the ranks' samples", "no DataLoader fed the training")
        for by_rank in epochs:
            for read in by_rank.values():
                yield from self._report(read, _repeated_by_workers(read))
            reads = [by_rank[rank] for rank in data_ranks if rank in by_rank]
            if len(reads) == len(data_ranks) > 1 and copies.are_data_parallel(data_ranks):
                yield from self._compare_ranks(reads)
                yield from self._skipped_batch(reads)
            elif len(data_ranks) > 1:
                yield Skip("overlap and coverage of some epochs", "not every rank began them in the same step")

    def _report(self, read: Read, found: Iterator[RawFinding]) -> Outputs:
        return (self.at(read.rank, read.begun, replace(raw, where=read.begun.where)) for raw in found)

    def _compare_ranks(self, reads: list[Read]) -> Outputs:
        by_index, alike = self.context.passes.share_indices(reads), dict[Hashable, list[Read]]()
        for read in reads:
            alike.setdefault(tuple(read.indices if by_index else read.fingerprints or [read.rank]), []).append(read)
        for group in (each for each in alike.values() if len(each) > 1 and by_index):
            yield from self._report(group[0], self._same_samples(group))
        distinct = [group[0] for group in alike.values()]
        if len({each.begun.size for each in reads}) > 1 and all(each.begun.sharded for each in reads):
            yield from self._report(reads[0], _unequal_datasets(reads))
            return
        overlap = [*(_overlap_by_index(distinct) if by_index else ())] or [*_overlap_by_value(distinct)]
        yield from self._report(reads[0], (replace(raw, subject="overlap") for raw in overlap))
        if len(distinct) > 1 and (by_index or all(each.has_distinct_values for each in distinct)):
            yield Count()
        elif len(distinct) > 1:
            yield Skip("overlap of the ranks' samples", "neither their indices nor their values tell them apart")
        if overlap or len({each.begun.size for each in reads}) > 1 or reads[0].begun.size is None:
            return
        if any(each.samples is None for each in reads):
            if not any(each.samples for each in self.context.passes.reads.values() if each.begun.trains):
                yield Skip("whether an epoch covers the dataset", "no epoch ran to its end")
        elif by_index or not set(reads[0].indices) & set(reads[1].indices):
            yield from self._coverage(reads)

    def _skipped_batch(self, reads: list[Read]) -> Outputs:
        """It explains a later stall: a rank that skips a batch runs out of them before the others."""
        if not any(each.ending and each.ending.cause == "stall" for each in self.context.exits.values()) and not any(
            state.crash and timed_out(state.crash) for state in self.ranks.values()
        ):
            return
        taken = {read.rank: Counter(each.step for each in read.batches if each.fingerprints) for read in reads}
        for step in range(reads[0].begun.step, min(max(each, default=0) for each in taken.values())):
            fewest = min(each[step] for each in taken.values())
            if ranks := [rank for rank, each in taken.items() if each[step] > fewest]:
                message = (
                    f"{numbered('Rank', ranks)} took more batches for this step than the others, and so skipped one."
                )
                yield RawFinding(
                    "step.skipped",
                    message,
                    None,
                    ranks,
                    step,
                    where=reads[0].begun.where,
                    case="If a rank skips a batch",
                )
                return

    def _same_samples(self, group: list[Read]) -> Iterator[RawFinding]:
        """Equal batches are found by their values. Augmentation changes those, and leaves the indices."""
        ranks, first = [each.rank for each in group], group[0]
        exchanges = any(each.how == "all-to-all" for each in self.ranks[first.rank].followed.shards)
        augmented = len({tuple(each.fingerprints) for each in group}) > 1
        if augmented and len(first.batches) > 1 and first.fed_whole and not exchanges:
            message = f"{numbered('Rank', ranks)} take the same samples in the same order."
            yield RawFinding("data.same-samples", message, ranks=ranks, subject=f"ranks {ranks}")

    def _coverage(self, reads: list[Read]) -> Outputs:
        size, pools = reads[0].begun.size or 0, [each.begun.pool for each in reads]
        if [] in pools or not all(each.indices for each in reads):
            return
        pool = {*samples.all_followed(size).tolist()} if None in pools else {i for each in pools for i in each or ()}
        missing = pool.difference(*(each.indices for each in reads))
        share, batch = 1 - len(missing) / max(1, len(pool)), max(each.size for r in reads for each in r.batches)
        yield Count()
        if len(missing) * samples.stride(size) < len(reads) * batch or any(each.begun.replacement for each in reads):
            return
        sharded = all(each.begun.sharded for each in reads)
        repeats = sum(len(each.indices) for each in reads) > len({index for each in reads for index in each.indices})
        if (repeats and not sharded) or share > (_MOST_COVERED if sharded else 1 / len(reads) + 0.05):
            yield Skip(f"{1 - share:.0%} of the samples", "the sampler leaves them out of an epoch, which may be meant")
            return
        message = f"In a whole epoch, all ranks together trained on {share:.0%} of the samples."
        severity: Severity | None = "error" if sharded and share <= 0.5 else None
        raw = RawFinding("data.samples-left-out", message, ranks=[each.rank for each in reads], severity=severity)
        yield from self._report(reads[0], iter([raw]))


def _shared(keys: Sequence[set[Hashable]]) -> set[Hashable]:
    return {key for key, ranks in Counter(key for own in keys for key in own).items() if ranks > 1}


def _unpadded(read: Read) -> Read:
    """Samplers fill the last batch with samples that another rank has had."""
    return replace(read, batches=read.batches[:-1])


def _overlap_by_index(reads: list[Read]) -> Iterator[RawFinding]:
    if any(each.begun.replacement or len(set(own := _unpadded(each).indices)) < len(own) for each in reads):
        return
    keys: list[set[Hashable]] = [set(_unpadded(each).indices) for each in reads]
    if shared := _shared(keys):
        ranks = [read.rank for read, own in zip(reads, keys, strict=True) if own & shared]
        followed = count(len(set().union(*keys)), "sample")
        message = f"Of {followed} that were followed, {len(shared):,} went to several ranks in one epoch."
        begun = [each.begun for each in reads]
        if len({tuple(each.pool or ()) for each in begun}) > 1 and all(each.sharded for each in begun):
            message += " Each rank has made another Subset of the dataset."
            yield RawFinding(
                "data.overlapping-shards", message, None, ranks, severity="error", case="If the data differs"
            )
        elif all(each.sharded for each in begun):
            yield RawFinding("data.overlapping-shards", message, ranks=ranks, severity="error")
        else:
            yield RawFinding("data.overlapping-shards", message, ranks=ranks, case="Without a DistributedSampler")


def _overlap_by_value(reads: list[Read]) -> Iterator[RawFinding]:
    if any(each.begun.replacement or not each.has_distinct_values for each in reads):
        return
    keys: list[set[Hashable]] = [set(_unpadded(each).fingerprints) for each in reads]
    if len(shared := _shared(keys)) >= max(_FEWEST_EQUAL, _LEAST_SHARE * min(map(len, keys))):
        ranks = [read.rank for read, own in zip(reads, keys, strict=True) if own & shared]
        message = f"Among an epoch's first samples, {len(shared):,} have the same values on several ranks."
        if all(each.begun.sharded for each in reads):
            yield RawFinding(
                "data.overlapping-shards", message, None, ranks, severity="error", case="If the data differs"
            )
        else:
            yield RawFinding("data.overlapping-shards", message, ranks=ranks, case="Without a DistributedSampler")


def _unequal_datasets(reads: list[Read]) -> Iterator[RawFinding]:
    odd = next(each for each in reads if each.begun.size != reads[0].begun.size)
    message = (
        f"A DistributedSampler shards a dataset that has {count(reads[0].begun.size or 0, 'sample')} on rank "
        f"{reads[0].rank}, and {odd.begun.size or 0:,} on rank {odd.rank}."
    )
    yield RawFinding("data.datasets-differ", message, ranks=[odd.rank], severity="error", subject="samples")


def _repeated_by_workers(read: Read) -> Iterator[RawFinding]:
    workers, copies = read.begun.workers, Counter(read.fingerprints)
    repeated = sum(each for each in copies.values() if each == workers)
    rest = workers * max((each.size for each in read.batches), default=0) * (read.samples is None)
    if read.begun.size is None and workers > 1 and repeated >= max(2 * _FEWEST_EQUAL, 0.9 * (copies.total() - rest)):
        message = f"Each of the DataLoader's {workers} workers yields the same samples."
        yield RawFinding("data.repeated-batches", message, severity="error", subject="batches")
