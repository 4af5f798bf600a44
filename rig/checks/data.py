"""Checks that the ranks train on different samples."""

from dataclasses import replace
from itertools import groupby

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.first_batches import fed_by_rank, inputs_in
from rig.checks.ranks import split_by_majority
from rig.checks.steady.condition import Condition, Windows
from rig.checks.steady.inputs import FirstPasses
from rig.checks.updates import PairedStep
from rig.report.wording import count, numbered
from rig.store.events import LASTING_STEPS, Fed, Reduced, Shuffled
from rig.store.steps import Step


class DataCheck(JournalCheck):
    family = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # The sets of ranks that have had the same batch at every step, each with two of the batches if they vary.
        self._alike: dict[tuple[int, ...], list[Fed]] = {tuple(self.ranks): []}
        self._own_gradients: set[tuple[int, ...]] = set()  # those sets whose local gradients have differed
        self._streak: list[Fed] = []  # rank 0's, in the latest steps in which all ranks had one batch, and a new one
        self._synchronised = False  # a wrapper or the script averages the ranks' gradients

    def see(self, step: PairedStep) -> Outputs:
        fed = fed_by_rank(step)
        inputs = {rank: inputs_in(own) for rank, own in fed.items()}
        if len(fed) == len(self.ranks) > 1:
            self._synchronised |= any(each.groups or each.followed.shared for each in self.ranks.values())
            yield from self._compare_ranks(step, inputs, fed)
        yield from self._compare_tensor_parallel(inputs, fed)
        yield from self._check_shards(list(step.of(Shuffled)))

    def is_steady(self, step: PairedStep) -> bool:
        undecided = len(self.ranks) > 1 and (self._alike or 0 < len(self._streak) < LASTING_STEPS)
        return not any(step.of(Fed)) or (self.context.first_batches.is_complete(len(self.ranks)) and not undecided)

    def conditions(self, windows: Windows) -> list[Condition]:
        return [FirstPasses(windows, "inputs")]

    def finish(self) -> Outputs:
        if len(self.ranks) == 1:
            yield Skip("samples across ranks", "there is one process")
        for ranks, batches in self._alike.items():
            if len(batches) > 1 and self.context.copies.are_data_parallel(ranks):
                who = "all ranks" if len(ranks) == len(self.ranks) else numbered("rank", ranks)
                message = f"At every step, {who} trained on the same batch."
                # With dropout their gradients differ, which may also come from each rank's own part of the outputs.
                certain = (
                    self._synchronised
                    and not batches[0].by_loss
                    and (ranks not in self._own_gradients or self._are_loaded_alike(ranks))
                )
                raw = RawFinding("data.same-samples", message, ranks=ranks, severity="error" if certain else None)
                yield self.at(ranks[0], batches[0], replace(raw, subject=f"ranks {list(ranks)}"))
        everyone = tuple(self.ranks)
        late = len(self._streak) == LASTING_STEPS and everyone not in self._alike
        if late and self.context.copies.are_data_parallel(everyone):
            message = f"From here on, for {LASTING_STEPS} steps or more, all ranks trained on the same batch."
            yield self.at(0, self._streak[0], RawFinding("data.same-samples", message, ranks=everyone, subject="later"))
        yield from self._shifted_batches()
        first = self.context.first_batches.of_rank_0
        runs = [len(list(run)) for _, run in groupby(first, inputs_in)][:-1]
        if len(runs) > 1 and min(runs) == max(runs) > 1:
            message = f"Each batch was trained on in {count(runs[0], 'step')} in a row."
            yield self.at(0, first[1][0], RawFinding("data.repeated-batches", message, subject="batches"))

    def _shifted_batches(self) -> Outputs:
        """Before any rank repeats a batch of its own, the first epoch has not ended."""
        seen: dict[tuple[str, ...], tuple[int, int]] = {}
        shifted: list[tuple[int, int, int]] = []
        for step, inputs in enumerate(first := self.context.first_batches.of_all):
            for rank, batch in inputs.items():
                other, earlier = seen.setdefault(batch, (rank, step))
                if earlier < step and other == rank:
                    return
                if earlier < step and self.context.copies.are_data_parallel([rank, other]):
                    shifted.append((step, rank, other))
        if len({step for step, *_ in shifted}) >= max(3, len(first) * 0.6):
            step, rank, other = shifted[0]
            message = f"Rank {rank} trains on the batches that rank {other} had in earlier steps."
            raw = RawFinding(
                "data.overlapping-shards", message, None, [rank], step, case="Without a DistributedSampler"
            )
            yield replace(raw, subject="overlap")

    def _are_loaded_alike(self, ranks: tuple[int, ...]) -> bool:
        reads = next(self.context.passes.epochs(), {})
        return {*ranks} <= reads.keys() and len({tuple(reads[rank].order) for rank in ranks}) == 1

    def _compare_tensor_parallel(self, inputs: dict[int, tuple[str, ...]], fed: dict[int, list[Fed]]) -> Outputs:
        """Unless the group sums the gradient of the layer's input, each rank may have its own features of a sample."""
        for rank in fed:
            own = (each for each in self.ranks[rank].followed.shards if each.same_input and each.ranks[0] == rank)
            for shards in own:
                divided = any(shards in self.context.copies.regions(name, rank) for name in shards.names)
                if not divided or not {*shards.ranks} <= fed.keys():
                    continue
                yield Count()
                if others := split_by_majority({each: inputs[each] for each in shards.ranks})[1]:
                    message = (
                        f"{numbered('Rank', shards.ranks)} are a tensor-parallel group, and must give the model the "
                        f"same input. It differs on {numbered('rank', others)}."
                    )
                    raw = RawFinding("data.inputs-differ", message, None, others, subject="input")
                    yield self.at(
                        others[0], fed[others[0]][0], raw if shards.closed else replace(raw, severity="warning")
                    )

    def _compare_ranks(self, step: Step, inputs: dict[int, tuple[str, ...]], fed: dict[int, list[Fed]]) -> Outputs:
        """Equal inputs are not enough, since each rank may use a different part of one graph's outputs."""
        local: dict[int, list[object]] = {}
        for rank, reduced in step.of(Reduced):
            local.setdefault(rank, []).extend(tuple(gradient.local) for gradient in reduced.gradients)
        if len(set(inputs.values())) < len(inputs) and len(local) < len(self.ranks):
            return
        yield Count(len(set(inputs.values())) > 1 or len(set(map(tuple, local.values()))) > 1)

        def batch_and_gradients(rank: int) -> object:
            """Dropout makes the gradients of one batch differ, so compare only the inputs then."""
            # Before an all-to-all, every rank may get the global batch and take its own part of it.
            exchanges = any(each.how == "all-to-all" for each in self.ranks[rank].followed.shards)
            return inputs[rank], None if fed[rank][0].random and not exchanges else tuple(local.get(rank, ()))

        if len(self._streak) < LASTING_STEPS:
            same = len(set(inputs.values())) == 1 and len(set(map(batch_and_gradients, self.ranks))) == 1
            is_new = not self._streak or self._streak[-1].inputs != fed[0][0].inputs
            self._streak = [*self._streak, fed[0][0]] if same and is_new else []
        alike, self._alike = self._alike, {}
        for ranks, batches in alike.items():
            parts: dict[object, list[int]] = {}
            for rank in ranks:
                parts.setdefault(batch_and_gradients(rank), []).append(rank)
            for part in (part for part in parts.values() if len(part) > 1):
                batch = fed[part[0]][0]
                if ranks in self._own_gradients or len({tuple(local.get(rank, [rank])) for rank in part}) > 1:
                    self._own_gradients.add(tuple(part))
                new = not batches or batches[0].inputs != batch.inputs
                self._alike[tuple(part)] = [*batches[:1], batch] if new else batches

    def _check_shards(self, shuffles: list[tuple[int, Shuffled]]) -> Outputs:
        for sampler in {shuffled.sampler for _, shuffled in shuffles}:
            peers = {rank: each for rank, each in shuffles if each.sampler == sampler and each.shard}
            if len(peers) > 1 and (others := split_by_majority({rank: each.seed for rank, each in peers.items()})[1]):
                message = (
                    f"The DistributedSampler of {numbered('rank', others)} has another seed or epoch than the rest, "
                    "so the shards overlap and leave samples out."
                )
                raw = RawFinding("data.overlapping-shards", message, ranks=others, where=peers[others[0]].where)
                yield self.at(others[0], peers[others[0]], replace(raw, severity="error", subject="overlap"))
