"""Checks that an index gives the same sample, and a token the same id, on every rank."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding
from rig.checks.passes import Read
from rig.checks.updates import PairedStep
from rig.report.wording import count
from rig.store.events import Probed, SampleField, TensorInfo, Vocabulary

_FEWEST_REPEATS, _LEAST_CONSISTENT = 8, 0.8


class MeaningCheck(JournalCheck):
    family = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._vocabularies: dict[str, dict[int, Vocabulary]] = defaultdict(dict)
        self._tensors: dict[str, TensorInfo] = {}

    def see(self, step: PairedStep) -> tuple[()]:
        for rank, each in step.of(Vocabulary):
            self._vocabularies[each.name].setdefault(rank, each)
        self._tensors |= next(iter(self.ranks.values())).tensors  # the model may be freed before the end
        return ()

    def finish(self) -> Outputs:
        for by_rank in self._vocabularies.values():
            (first, usual), *others = by_rank.items()
            for rank, own in others:
                yield from (self.at(rank, own, raw) for raw in self._compare_ids(first, usual, rank, own))
        passes, copies = self.context.passes, self.context.copies
        reads = next((each for each in passes.epochs() if any(r.begun.size for r in each.values())), {})
        ranks = [rank for rank in passes.probes if rank in reads]
        for rank in (each for each in ranks[1:] if copies.are_data_parallel([ranks[0], each])):
            found = list(self._compare_samples(reads[ranks[0]], reads[rank]))
            yield Count(bool(passes.probes[rank].fields) and reads[rank].begun.sharded)
            yield from (self.at(rank, reads[rank].begun, replace(raw, where=reads[rank].begun.where)) for raw in found)

    def _compare_ids(self, first: int, usual: Vocabulary, rank: int, own: Vocabulary) -> Iterator[RawFinding]:
        common = usual.ids.keys() & own.ids.keys()
        differing = sum(usual.ids[token] != own.ids[token] for token in common)
        if differing > 1 and (name := self._table(max(own.rows, usual.rows), rank, first, own.by_text)):
            message = (
                f"`{own.name}` gives {differing} of {count(len(common), 'common token')} another id on rank {rank} "
                f"than on rank {first}. Its ids fit {name}, whose rows the ranks share."
            )
            yield RawFinding(
                "data.ids-differ", message, name, severity=None if own.by_text else "warning", subject="ids"
            )

    def _table(self, rows: int, rank: int, other: int, any_layer: bool) -> str | None:
        """The smallest shared table that the ids fit. Labels index an output layer, and node ids may index anything."""
        state, copies = self.ranks[rank], self.context.copies
        fitting = (
            (not each.table, each.shape[0], name)
            for name, each in self._tensors.items()
            if each.trainable and len(each.shape) == 2 and each.shape[0] >= rows and name not in state.shardings
            if each.table or (any_layer and each.shape[0] == rows)
            if other in (state.groups.get(name) or copies.of(name, rank) or ())
        )
        return min(fitting, key=lambda each: (each[1], each[0]), default=(0, 0, None))[2]

    def _compare_samples(self, first: Read, read: Read) -> Iterator[RawFinding]:
        usual, own = (self.context.passes.probes[each.rank] for each in (first, read))
        paths = [path for path in usual.fields if path in own.fields and usual.size == own.size]
        if not (differing := [path for path in paths if _differ(usual.fields[path], own.fields[path])]):
            return
        ranks = f"on rank {read.rank} than on rank {first.rank}"
        varied = any(len(set(usual.fields[path].fingerprints)) > 1 for path in paths if path not in differing)
        renumbered = [path for path in differing if _is_renumbered(usual.fields[path], own.fields[path])]
        with_ids = [path for path in differing if _have_equal_lengths(usual.fields[path], own.fields[path])]
        moved = any(_is_reordered(usual, own, path) for path in differing) and not renumbered
        if renumbered or (varied and with_ids and read.begun.sharded):
            path = (renumbered or with_ids)[0]
            rows = 1 + max(each for ids in own.fields[path].ids for each in ids)
            message = f"The same sample has other ids {ranks}, in `{path}`."
            name = self._table(rows, read.rank, first.rank, any_layer=True)
            if name or renumbered:
                yield RawFinding(
                    "data.ids-differ", message, name, severity=None if renumbered else "warning", subject="ids"
                )
        elif read.begun.sharded and first.begun.sharded and not varied:
            what = "has its samples in another order" if moved else "has other samples"
            message = f"A DistributedSampler shards a dataset that {what} {ranks}."
            yield RawFinding("data.datasets-differ", message, severity="error" if moved else None, subject="samples")


def _differ(one: SampleField, other: SampleField) -> bool:
    """A slow rank may have read fewer samples."""
    return any(a != b for a, b in zip(one.fingerprints, other.fingerprints, strict=False))


def _have_equal_lengths(one: SampleField, other: SampleField) -> bool:
    return any(one.ids) and all(len(a) == len(b) for a, b in zip(one.ids, other.ids, strict=False))


def _is_renumbered(one: SampleField, other: SampleField) -> bool:
    """Whether each id of one rank stands for one id of the other, wherever it occurs. Padding would hide that."""
    if not _have_equal_lengths(one, other):
        return False
    pairs = [pair for a, b in zip(one.ids, other.ids, strict=False) for pair in zip(a, b, strict=True)]
    commonest = Counter(pairs).most_common(1)[0][0]
    counts = Counter(pair for pair in pairs if pair != commonest)
    for side in (0, 1):
        # An id that occurs again either has its usual partner, or another.
        usual = {pair[side]: times for pair, times in reversed(counts.most_common())}
        consistent, repeats = sum(usual.values()) - len(usual), counts.total() - len(usual)
        if consistent < max(_FEWEST_REPEATS, _LEAST_CONSISTENT * repeats):
            return False
    return True


def _is_reordered(one: Probed, other: Probed, path: str) -> bool:
    ours, theirs = one.fields[path].fingerprints, other.fields[path].fingerprints
    distinct = len(set(ours)) == len(ours) and len(set(theirs)) == len(theirs)
    return distinct and len(set(ours) & set(theirs)) >= max(4, len(ours) // 5)
