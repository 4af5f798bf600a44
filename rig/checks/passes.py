"""Collects the passes over DataLoaders, and tells which ranks' passes make up one epoch."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rig.store.events import Event, Fed, Loaded, Pass, PassEnded, Probed
from rig.store.steps import Step

_MOST_DUPLICATES = 0.05  # in data with more, equal values do not show that two samples are one
_MOST_INDICES = 4096  # of a pass. Only a sampler that draws samples again has more followed ones, as an endless one


@dataclass
class Read:
    """What one rank took from one pass."""

    rank: int
    begun: Pass
    batches: list[Loaded] = field(default_factory=list)
    samples: int | None = None  # once the loader is exhausted
    fed_whole: bool = True  # the model got whole batches, and not a slice of each
    drawn: int = 0  # the number of indices in `batches`
    is_partial: bool = False  # `batches` lacks some: they were too many, or were deleted before they were judged

    @property
    def indices(self) -> list[int]:
        return [index for batch in self.batches for index in batch.indices]

    @property
    def fingerprints(self) -> list[str]:
        return [each for batch in self.batches for each in batch.fingerprints]

    @property
    def order(self) -> Sequence[object]:
        return self.indices or self.fingerprints

    @property
    def by_index(self) -> dict[int, str]:
        return {i: each for batch in self.batches for i, each in zip(batch.indices, batch.fingerprints, strict=False)}

    @property
    def has_distinct_values(self) -> bool:
        own = self.fingerprints
        return bool(own) and len(own) - len(set(own)) <= _MOST_DUPLICATES * len(own)


class Passes:
    """The hooks record only the first few, so this does not grow with the job."""

    def __init__(self) -> None:
        self.reads: dict[tuple[int, int], Read] = {}  # by rank and number
        self.probes: dict[int, Probed] = {}

    def see(self, step: Step) -> None:
        for read in self.reads.values() if step.missing is not None else ():
            read.is_partial |= read.samples is None
        for rank, events in step.events.items():
            loaded: list[tuple[Read, Loaded]] = []
            for event in events:
                self._see(rank, event, loaded)

    def _see(self, rank: int, event: Event, loaded: list[tuple[Read, Loaded]]) -> None:
        if isinstance(event, Pass):
            self.reads[rank, event.number] = Read(rank, event)
        elif isinstance(event, Loaded) and (read := self.reads.get((rank, event.number))):
            if read.drawn < _MOST_INDICES:
                read.batches.append(event)
                read.drawn += len(event.indices)
            else:
                read.is_partial = True
            loaded.append((read, event))
        elif isinstance(event, PassEnded) and (read := self.reads.get((rank, event.number))):
            read.samples = None if read.is_partial else event.samples
        elif isinstance(event, Probed):
            self.probes[rank] = event
        elif isinstance(event, Fed):
            while loaded:
                read, batch = loaded.pop()
                read.fed_whole &= not event.lengths or batch.size in event.lengths

    def epochs(self) -> Iterator[dict[int, Read]]:
        """The passes that began to feed training in the same step, by rank."""
        found: dict[tuple[int, int], dict[int, Read]] = defaultdict(dict)
        begun = Counter[tuple[int, int]]()
        for read in (each for each in self.reads.values() if each.begun.trains):
            begun[read.rank, read.begun.step] += 1
            found[read.begun.step, begun[read.rank, read.begun.step]][read.rank] = read
        return (found[key] for key in sorted(found))

    def share_indices(self, reads: Sequence[Read]) -> bool:
        """Whether an index is known to give the same sample on all these ranks."""
        if len({each.begun.size for each in reads}) > 1 or reads[0].begun.size is None:
            return False
        probes = [self.probes.get(each.rank) for each in reads]
        if (first := probes[0]) and first.size == reads[0].begun.size and first.fields and all(probes):
            return all(each and each.fields == first.fields for each in probes)
        known = reads[0].by_index
        equal = (known.get(index) == value for each in reads[1:] for index, value in each.by_index.items())
        return all(each.begun.sharded for each in reads) or any(equal)
