"""Checks that each epoch has a new order, if its sampler or stream is meant to shuffle."""

from collections.abc import Sequence

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding
from rig.checks.first_batches import inputs_in
from rig.checks.passes import Read
from rig.checks.updates import PairedStep
from rig.store.events import Event, Fed, Shuffled, Wrapping

_CODE = "data.repeated-shuffle"
_FEWEST_TO_SHUFFLE, _FEWEST_TO_COMPARE = 8, 4  # fewer samples can come in the same order by chance


class ShuffleCheck(JournalCheck):
    """torch's samplers are followed in every pass. Other samplers and streams show their order in the first passes."""

    family = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._latest: dict[tuple[int, int], Shuffled] = {}  # by rank and sampler
        self._shuffles = 0  # rank 0's

    def see(self, step: PairedStep) -> Outputs:
        if step.resharded:  # a new model may begin with the order that the last one had
            self._latest = {key: last for key, last in self._latest.items() if key[0] not in step.resharded}
        for rank, each in step.of(Event):
            if isinstance(each, Shuffled):
                self._shuffles += rank == 0
                yield from self._check_sampler(rank, each)
            elif isinstance(each, Wrapping):
                self._latest = {key: last for key, last in self._latest.items() if key[0] != rank}

    def is_steady(self, step: PairedStep) -> bool:
        return self.context.first_batches.is_complete(len(self.ranks)) or not any(step.of(Fed))

    def finish(self) -> Outputs:
        yield from self._cached_epoch()
        latest: dict[tuple[int, int], Read] = {}
        for read in (each for by_rank in self.context.passes.epochs() for each in by_rank.values()):
            if (last := latest.get(key := (read.rank, read.begun.view))) and read.begun.shuffles:
                yield from self._check_pass(last, read)
            latest[key] = read

    def _check_sampler(self, rank: int, shuffled: Shuffled) -> Outputs:
        last = self._latest.get((rank, shuffled.sampler))
        self._latest[rank, shuffled.sampler] = shuffled
        if last is None or last.step == shuffled.step:
            return
        yield Count()
        if shuffled.seed is None and _is_repeated(last.head, shuffled.head, shuffled.size):
            yield self.at(rank, shuffled, _repeated("its sampler got the same seed again", shuffled.where))
        elif shuffled.seed is not None and shuffled.seed == last.seed:
            raw = _repeated("its DistributedSampler is still at the same epoch", shuffled.where)
            yield self.at(rank, shuffled, raw.as_error())

    def _check_pass(self, last: Read, read: Read) -> Outputs:
        in_order = read.indices and read.indices == sorted(read.indices)
        if _is_repeated(last.order, read.order, min(len(last.order), len(read.order))) and not in_order:
            case = "With a stream and workers" if read.begun.size is None and read.begun.workers else None
            raw = _repeated("its sampler or stream is meant to shuffle, and did not", read.begun.where, case)
            yield self.at(read.rank, read.begun, raw)

    def _cached_epoch(self) -> Outputs:
        """One pass over a sampler that shuffles, whose batches then come again in the same order."""
        order = list(map(inputs_in, first := self.context.first_batches.of_rank_0))
        period = order.index(order[0], 1) if order and order[0] in order[1:] else 0
        if self._shuffles == 1 and 1 < period < len(order) - 1 and order[period:] == order[:-period]:
            message = "The batches of the first epoch come again in the same order, and the sampler is not asked again."
            yield self.at(0, first[period][0], RawFinding(_CODE, message, case="With itertools.cycle"))


def _is_repeated(before: Sequence[object], now: Sequence[object], samples: int) -> bool:
    """Whether two passes over that many samples begin alike, and not by chance."""
    length = min(len(before), len(now))
    return samples >= _FEWEST_TO_SHUFFLE and length >= _FEWEST_TO_COMPARE and before[:length] == now[:length]


def _repeated(why: str, where: str | None, case: str | None = None) -> RawFinding:
    return RawFinding(_CODE, f"An epoch has the same order as the one before: {why}.", where=where, case=case)
