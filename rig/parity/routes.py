"""Chooses the replays of one recording of a script, and compares them with it.

The first run records the ranks. Every later run replays its weights, samples and random draws. A mismatch is reported
only after more runs have ruled out rounding, and the reasons for which a healthy script can differ.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import structs

from rig.parity import places, schedules
from rig.parity.doubts import lacks_samples, private_steps, with_doubts
from rig.parity.runs import (
    divides_its_batches,
    is_fed,
    needs_other_batches,
    repeats_its_gradients,
    side_of,
)
from rig.parity.shards import Run, data_ranks, is_by_hand
from rig.parity.steps import Comparison, NoVerdict, compare
from rig.parity.unreduced import is_local_sgd, taken_from_first_rank, unreduced
from rig.report.wording import listed
from rig.store.parity import Mismatch
from rig.store.report import Skipped
from rig.store.traces import Trace

Grouping = Literal["same", "shuffled", "mirrored"]
_WIDER = (16, -16)
PERTURBATIONS = (1, *_WIDER)


@dataclass(frozen=True)
class Replay:
    one_process: bool = False
    grouping: Grouping = "same"
    """`shuffled`: other samples of the step share a batch. `mirrored`: every rank gets rank 0's batches."""
    ratio: int = 1
    """Its micro-batches for each one of the recording."""
    perturbation: int = 0
    """How far the weights are moved, and in which direction. 1 is a few rounding errors."""
    stacked: bool = False
    """A draw with several rows for each sample holds one view of the whole batch after the other."""
    repeated: bool = False
    """Every step gets the weights and the variables of the first."""


_MIRRORED = Replay(grouping="mirrored"), "every rank on the same batch"
_NO_SCHEDULE = Skipped(what="the schedule of the learning rate", reason="the global batch did not run")

Runner = Callable[[Replay, str], Run]
"""Makes a replay. The text tells the user what it is for. It raises NoVerdict if the run fails."""


class ShardedByHand(Exception):
    """One process has tensors that rank 0 lacks, or has only a part of."""

    def __init__(self, whole: Trace) -> None:
        self.whole = whole


class Routes:
    def __init__(self, recorded: Run, runner: Runner, *, finds_shards: bool = False) -> None:
        self._finds_shards, self._data_ranks = finds_shards, len(data_ranks(recorded))
        self._recorded, self._runner, self._fed = recorded, runner, is_fed(recorded)
        self._runs: dict[Replay, Run] = {Replay(): recorded}
        self.schedule: list[Mismatch | Skipped] = []
        self.has_reference = False
        self.lacks_samples = False
        """Whether the variables of the training loop may supply what one process lacked."""

    @property
    def notes(self) -> list[Skipped]:
        meshes = dict.fromkeys(run[0].mesh for run in self._runs.values() if run[0].mesh)
        reason = "one process got a mesh of one rank, and any other use of those sizes kept its value"
        notes = [Skipped(what=f"the sizes of the mesh {list(each)}", reason=reason) for each in meshes]
        if self._recorded[0].variables:
            reason = "one process got the ranks' tensors at its first call of a module, concatenated"
            notes.append(Skipped(what="the code that builds a batch", reason=reason))
        return notes

    def compare(self) -> Comparison:
        recorded = self._recorded
        if is_local_sgd(recorded):
            return self._local_sgd()
        own = compare(recorded, [structs.replace(recorded[0], by_update=unreduced(recorded)), *recorded[1:]])
        if not own.steps and not (self._finds_shards and places.differ(recorded)):  # no replay could change that
            return own
        try:
            single = self.fitted(Replay(one_process=True), "one process on the ranks' samples")
        except NoVerdict:
            if not self._fed or self._data_ranks == 1 or recorded[0].variables:
                raise
            self.lacks_samples = not recorded[0].samples  # a draw may have outgrown the script's own batch
            self.schedule = [_NO_SCHEDULE]
            return self._with_same_batch_size()
        reference = self._runs[single]
        self.schedule = schedules.compare(recorded[0], reference[0])
        self.has_reference, self.lacks_samples = True, self._data_ranks > 1 and lacks_samples(recorded, reference)
        result = self.confirmed(recorded, reference, single)
        if recorded[0].variables:
            return self._by_variables(result, single)
        factors = result.mismatches[0].factors if result.failed_steps else None
        if (
            reference[0].oversize
            and factors
            and all(math.isclose(f, 1 / self._data_ranks, rel_tol=1e-3) for f in factors)
        ):
            # A sum that is divided by a constant grows with a batch that it was not written for.
            if not (second := self._with_same_batch_size()).failed_steps:
                return second
        elif self._fed and result.steps and not result.failed_steps and len(reference[0].steps[0].micro_batches) > 1:
            result = self._regrouped(result, single)
        if result.failed_steps and self._fed and self._data_ranks > 1 and not divides_its_batches(recorded):
            self._mirrored()
            if _may_have_attached_loss(result.mismatches[0], recorded, reference):
                result.mismatches[0] = self._attached_loss(result.mismatches[0])
            elif not result.mismatches[0].certain and result.mismatches[0].kind != "update":
                result.mismatches[0] = self._other_loss(result.mismatches[0], oversize=reference[0].oversize)
        return result

    def fitted(self, replay: Replay, purpose: str) -> Replay:
        """Make the replay. The first try shows how many micro-batches the script makes of a step in it."""
        run = self._run(replay, purpose)
        if replay.one_process and len(run) > 1:
            raise NoVerdict(f"the script started {len(run)} ranks again; make it start one with --parity-args")
        if self._finds_shards and (places.misfits(self._recorded, run[0]) or places.guesses(self._recorded, run[0])):
            raise ShardedByHand(run[0])
        if not needs_other_batches(self._recorded, run[0].steps[0]):
            return replay
        counts = [len(each[0].steps[0].micro_batches) for each in (run, self._recorded)]
        if not counts[1] or counts[0] % counts[1]:
            raise NoVerdict(f"a step has {counts[1]} micro-batches on each rank, and {counts[0]} in the replay")
        self._run(replay := replace(replay, ratio=counts[0] // counts[1]), f"{purpose}, in {counts[0]} micro-batches")
        return replay

    def replayed(self, purpose: str) -> tuple[Replay, Run]:
        """A replay at whatever world size the runner starts. The script may have changed since the recording."""
        del self._runs[Replay()]
        replay = self.fitted(Replay(), purpose)
        return replay, self._runs[replay]

    def confirmed(self, got: Run, want: Run, base: Replay, *, mirrored: bool = False) -> Comparison:
        """After a mismatch, measure how far rounding moves the gradients of `base`, and allow for that.

        Rounding can also flip a ReLU, which spoils a single step. Two wider, opposite perturbations flip it too.
        Where each run keeps its own gradients, momentum carries that into all later steps.
        """
        result, perturbed = compare(got, want, mirrored=mirrored), list[tuple[Run, Run]]()
        for sizes in ((1,), _WIDER):
            differing, steps = len(result.failed_steps) + result.unsure, result.steps + result.unsure
            lasts = bool(result.failed_steps) and result.mismatches[0].by_update
            if differing and (sizes == (1,) or lasts or differing <= max(1, steps // 3)):
                runs = (self._run(replace(base, perturbation=size), "measuring rounding") for size in sizes)
                perturbed += [(self._runs[base], run) for run in runs]
                result = compare(got, want, perturbed, mirrored=mirrored)
        return result

    def _run(self, replay: Replay, purpose: str) -> Run:
        if replay not in self._runs:
            self._runs[replay] = self._runner(replay, purpose)
        return self._runs[replay]

    def _regrouped(self, result: Comparison, base: Replay) -> Comparison:
        """Under accumulation, one process can make the same mistake as the ranks. Other micro-batches reveal it."""
        try:
            shuffled = self._run(replace(base, grouping="shuffled"), "the same samples in other batches")
            second = self.confirmed(self._recorded, shuffled, base)
            if second.no_verdict:
                raise NoVerdict(second.no_verdict)
        except NoVerdict as reason:
            if not base.one_process:
                raise
            return replace(result, skipped=[*result.skipped, Skipped(what="the accumulation", reason=str(reason))])
        regrouped = [structs.replace(each, regrouped=True) for each in second.mismatches]
        skipped = [*result.skipped, *(each for each in second.skipped if each not in result.skipped)]
        return replace(second, mismatches=regrouped) if second.failed_steps else replace(result, skipped=skipped)

    def _local_sgd(self) -> Comparison:
        """Ranks that get the same batches never diverge, so with their averaging they must train as one process."""
        if not self._fed:
            self.lacks_samples = True
            raise NoVerdict("the ranks diverge, as in local SGD, and their samples do not come from a DataLoader")
        mirrored, _, result = self._on_one_batch()
        if not result.failed_steps and (names := taken_from_first_rank(self._recorded, mirrored)):
            raise NoVerdict(
                f"the ranks diverge, and then all get rank 0's {listed(names, 1)}, which discards the others' "
                "training; or an outer optimizer combines them in a way that the rig cannot tell from that"
            )
        self.schedule = [_NO_SCHEDULE]
        if result.failed_steps and self._recorded[0].variables:
            self._require_whole_batch(Replay(one_process=True, grouping="mirrored"))
        reason = "they diverge and meet again, as in local SGD, so all were compared with one process on one batch"
        return replace(result, skipped=[*result.skipped, Skipped(what="ranks on different batches", reason=reason)])

    def _by_variables(self, result: Comparison, single: Replay) -> Comparison:
        """A match counts. A mismatch may come from the concatenation, which is wrong for offsets and positions.

        So it counts only if each sample's gradient is right up to a factor, if the gradients match, or if it also
        shows on one rank's batch.
        """
        if result.failed_steps and (private := private_steps(self._run(*_MIRRORED))):  # as for a dummy batch
            result = self.confirmed(with_doubts(self._recorded, private), self._runs[single], single)
        if result.steps and not result.failed_steps and len(self._runs[single][0].steps[0].micro_batches) > 1:
            second = self._regrouped(result, single)
            if second.failed_steps and second.mismatches[0].kind != "weighted":
                reason = "the gradient differs in other micro-batches, but the script's variables may not be by sample"
                return replace(result, skipped=[*result.skipped, Skipped(what="the accumulation", reason=reason)])
            result = second
        if not result.failed_steps:
            return result
        self._require_whole_batch(single)
        if (first := result.mismatches[0]).kind in ("weighted", "clipping", "update"):
            return result
        *_, own = self._on_one_batch()
        # A script that keeps its global batch may divide by a size that one rank's batch does not have.
        may_scale = first.kind == "scaled" or self._runs[single][0].oversize
        if own.failed_steps and own.mismatches[0].certain and (may_scale or own.mismatches[0].kind != "scaled"):
            return own
        raise NoVerdict(
            f"the gradient of {first.tensor} differs, but not for certain on one rank's batch. The loss may relate "
            "the samples of a batch or divide by a fixed size, or the batches cannot be concatenated"
        )

    def _require_whole_batch(self, single: Replay) -> None:
        """The script may hold more of its batch than the rig replaces, such as a count of its tokens."""
        self._mirrored()
        if not repeats_its_gradients(self._run(replace(single, repeated=True), "one process on one step, repeated")):
            raise NoVerdict(
                "the gradients differ, but they also depend on something else that changes with each step, such as a "
                "count of tokens that is made before the forward pass"
            )

    def _with_same_batch_size(self) -> Comparison:
        """No batch is larger than the script's own: equal ranks against one process, then the ranks regrouped."""
        *_, result = self._on_one_batch()
        if result.steps and not result.failed_steps:
            result = self._regrouped(result, Replay())
        reason = "the script is written for its own batch size, so the ranks were compared at that size"
        return replace(result, skipped=[*result.skipped, Skipped(what="the global batch at once", reason=reason)])

    def _on_one_batch(self) -> tuple[Run, Run, Comparison]:
        """The ranks and one process, all on rank 0's batches, and how they compare."""
        mirrored = self._mirrored()
        single = self.fitted(Replay(one_process=True, grouping="mirrored"), "one process on that batch")
        return mirrored, self._runs[single], self.confirmed(mirrored, self._runs[single], single, mirrored=True)

    def _attached_loss(self, first: Mismatch) -> Mismatch:
        """An autograd Function can add a term in backward alone, such as the load balancing of a batch's experts."""
        with suppress(NoVerdict):
            *_, own = self._on_one_batch()
            if own.steps and not own.failed_steps and not first.regrouped:
                return structs.replace(first, kind="objective", certain=False)
        return first

    def _other_loss(self, first: Mismatch, *, oversize: bool) -> Mismatch:
        """A loss that differs can be meant only if each rank computes what one process does on that rank's batch."""
        with suppress(NoVerdict):
            ranks, single, own = self._on_one_batch()
            second = own.mismatches[0] if own.failed_steps else None
            if second and second.certain:
                if oversize or second.kind != "scaled":  # else it may divide by the batch size that it asked for
                    return second
            elif second or (not own.doubted and _other_value(ranks, single, first.step)):
                return structs.replace(first, kind="global-loss", certain=True)
            shuffled = self._run(Replay(grouping="shuffled"), "the same samples in other batches")
            if not ((regrouped := compare(self._recorded, shuffled)).failed_steps or regrouped.doubted):
                return structs.replace(first, kind="batch-size", certain=not oversize)
        return first

    def _mirrored(self) -> Run:
        """Ranks that get the same batch must compute the same. If not, something that is private to a rank counts."""
        run = self._run(*_MIRRORED)
        if reason := next(iter(private_steps(run).values()), None):
            raise NoVerdict(reason)
        return run


def _may_have_attached_loss(first: Mismatch, recorded: Run, reference: Run) -> bool:
    """With shards made by hand, only the model's result is compared, and a term from inside it shows in the loss."""
    if first.kind == "parameters" and is_by_hand(recorded):
        got, want = (side_of(run, first.step).loss for run in (recorded, reference))
        size, rounding = len(data_ranks(recorded)), max(2e-6, _rounding(reference))
        return not any(math.isclose(got * size**power, want, rel_tol=rounding) for power in (-1, 0, 1))
    return first.kind == "same-loss" and not recorded[0].gathers


def _rounding(run: Run) -> float:
    """By how much rounding can change its loss."""
    return 16 * max(run[0].epsilons.values(), default=0.0)


def _other_value(ranks: Run, single: Run, step: int) -> bool:
    """Whether the loss differs on one batch. Gathered copies of a batch change a softmax, but not its gradient."""
    if step >= min(len(ranks[0].steps), len(single[0].steps)):
        return False
    got, want = (sum(batch.loss for batch in run[0].steps[step].micro_batches) for run in (ranks, single))
    tolerance = max(1e-3, _rounding(single))
    # A script that reduces by hand may put the world size into its loss.
    return not any(math.isclose(got, want * len(data_ranks(ranks)) ** power, rel_tol=tolerance) for power in (-1, 0, 1))
