"""Does each rank train on samples of its own, and each epoch in an order of its own?"""

from itertools import groupby

from rig.checks.check import Check
from rig.checks.ledger import Draft, Ledger
from rig.checks.ranks import RankState, dissent
from rig.journal.events import Fed, Reduced, Shuffled
from rig.journal.reader import Step
from rig.journal.records import Plan
from rig.report.wording import count, numbered

_FEWEST_TO_SHUFFLE = 8  # fewer samples can come in the same order by chance
_FIRST_STEPS = 64


class DataCheck(Check):
    family = "data"

    def __init__(self, plan: Plan, ranks: dict[int, RankState], ledger: Ledger) -> None:
        super().__init__(plan, ranks, ledger)
        self._first_inputs: list[tuple[Fed, tuple[str, ...]]] = []  # rank 0's, by step
        self._alike: list[Fed] | None = []  # the first and latest differing steps, while all ranks have had the same
        self._passes: dict[tuple[int, int], Shuffled] = {}  # by rank and sampler, the latest

    def see(self, step: Step) -> None:
        fed: dict[int, list[Fed]] = {}
        for rank, event in step.of(Fed):
            fed.setdefault(rank, []).append(event)
        inputs = {rank: tuple(event.inputs for event in events) for rank, events in fed.items()}
        if 0 in fed and len(self._first_inputs) < _FIRST_STEPS:
            self._first_inputs.append((fed[0][0], inputs[0]))
        if len(fed) == len(self.ranks) > 1:
            self._compare_ranks(step, inputs, fed[0][0])
        shuffles = list(step.of(Shuffled))
        for rank, shuffled in shuffles:
            self._check_epoch(rank, shuffled)
        self._check_shards(shuffles)

    def finish(self) -> None:
        if len(self.ranks) == 1:
            self.skip("samples across ranks", "there is one process")
        if self._alike and len(self._alike) > 1:
            draft = Draft(
                "data.same-samples", "At every step, all ranks trained on the same batch.", ranks=list(self.ranks)
            )
            self.found(draft, 0, self._alike[0])
        runs = [len(list(run)) for _, run in groupby(inputs for _, inputs in self._first_inputs)][:-1]
        if len(runs) > 1 and min(runs) == max(runs) > 1:
            message = f"Each batch was trained on in {count(runs[0], 'step')} in a row."
            self.found(Draft("data.repeated-batches", message), 0, self._first_inputs[1][0])

    def _compare_ranks(self, step: Step, inputs: dict[int, tuple[str, ...]], first: Fed) -> None:
        """Equal inputs alone prove nothing: each rank may take its own part of one graph's outputs."""
        local: dict[int, list[object]] = {}
        for rank, reduced in step.of(Reduced):
            local.setdefault(rank, []).extend(tuple(gradient.local) for gradient in reduced.gradients)
        same_inputs = not dissent(inputs)[1]
        if same_inputs and len(local) < len(self.ranks):
            return
        self.count()
        # Dropout makes the gradients of one batch differ, so then the inputs have to do.
        if not same_inputs or not (first.random or not dissent({rank: tuple(each) for rank, each in local.items()})[1]):
            self._alike = None
        elif self._alike is not None and (not self._alike or self._alike[0].inputs != first.inputs):
            self._alike[1:] = [first]

    def _check_epoch(self, rank: int, shuffled: Shuffled) -> None:
        last = self._passes.get((rank, shuffled.sampler))
        self._passes[rank, shuffled.sampler] = shuffled
        if last is None or last.step == shuffled.step:
            return
        self.count()
        if shuffled.seed is not None:
            repeated, why = shuffled.seed == last.seed, "its DistributedSampler is still at the same epoch"
        else:
            repeated = shuffled.size >= _FEWEST_TO_SHUFFLE and len(last.head) >= 4 and shuffled.head == last.head
            why = "its sampler was seeded the same again"
        if repeated:
            message = f"An epoch has the same order as the one before: {why}."
            self.found(Draft("data.repeated-shuffle", message, where=shuffled.where), rank, shuffled)

    def _check_shards(self, shuffles: list[tuple[int, Shuffled]]) -> None:
        for sampler in {shuffled.sampler for _, shuffled in shuffles}:
            peers = {rank: each for rank, each in shuffles if each.sampler == sampler and each.shard}
            if len(peers) > 1 and (others := dissent({rank: each.seed for rank, each in peers.items()})[1]):
                message = (
                    f"The DistributedSampler of {numbered('rank', others)} has another seed or epoch than the rest, "
                    "so the shards overlap and leave samples out."
                )
                draft = Draft("data.overlapping-shards", message, ranks=others, where=peers[others[0]].where)
                self.found(draft, others[0], peers[others[0]])
