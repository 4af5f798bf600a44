"""Do the ranks make the same updates, and does each update do only what its optimizer promises?"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from rig.checks import differences
from rig.checks.check import Check
from rig.checks.ledger import Draft, Ledger
from rig.checks.ranks import RankState, dissent
from rig.checks.updates import Update, updates_of
from rig.journal.events import Event, Final, FinalParameter
from rig.journal.reader import Step
from rig.journal.records import Plan
from rig.patterns import matches_any
from rig.report.wording import count, numbered

T = TypeVar("T")

DIVERGENCES = (
    "step.skipped",
    "step.gradients-differ",
    "step.hyperparameters-differ",
    "step.state-differs",
    "step.weights-differ",
)


class StepCheck(Check):
    family = "step"

    def __init__(self, plan: Plan, ranks: dict[int, RankState], ledger: Ledger) -> None:
        super().__init__(plan, ranks, ledger)
        self._first_difference: dict[str, Draft] = {}
        self._first_of_step: dict[str, Draft] = {}  # by code
        self._started_equal: set[str] = set()  # of the parameters outside DDP
        self._longest_sweep = 1
        self._across_ranks = False

    def see(self, step: Step) -> None:
        self._first_of_step.clear()
        for name, by_rank in updates_of(step).items():
            for rank, updates in by_rank.items():
                for update in updates:
                    self._check_alone(name, rank, update)
            self._note_start(name, {rank: updates[0] for rank, updates in by_rank.items()})
            for peers in self._peers(name, by_rank):
                self._check_counts(name, peers, step)
                for aligned in _aligned(peers):
                    events = {rank: update.event for rank, update in aligned.items()}
                    self._report(name, differences.between_updates(name, aligned, self.ranks[min(aligned)]), events)
        self._check_finals(dict(step.of(Final)))

    def finish(self) -> None:
        if self.ledger.compared[self.family] and not self._across_ranks:
            why = "there is one process" if self.plan.ranks == 1 else "no update was made on two ranks that share it"
            self.skip("agreement across ranks", why)
        if self._longest_sweep > 1:
            at_end = ", and all at the end" if all(state.finished for state in self.ranks.values()) else ""
            reason = f"in large tables each is read once in {count(self._longest_sweep, 'update')}{at_end}"
            self.skip("rows without a gradient, at every step", reason)

    def _check_alone(self, name: str, rank: int, update: Update) -> None:
        optimizer, after, drafts = update.event.optimizer, update.after, []
        self._longest_sweep = max(self._longest_sweep, update.before.period)
        if update.before.replaced:
            drafts.append(
                Draft("step.replaced-parameter", f"{optimizer} holds an earlier {name} than the model's.", name)
            )
        if after is not None:
            self.count()
        if after is not None and not after.finite:
            tensor = self.ranks[rank].tensors.get(name)
            half = tensor is not None and tensor.dtype == "float16" and "eps" in update.settings
            cause = self.ledger.first("gradient.non-finite", "step.non-finite")
            message = f"{name} is not finite after {optimizer}'s step."
            drafts.append(Draft("step.non-finite", message, name, case="In fp16" if half else None, cause=cause))
        if after is not None and after.strayed:
            message = (
                f"{optimizer} changed rows of {name} that had no gradient, first {numbered('row', after.strayed)}."
            )
            drafts.append(Draft("step.untouched-rows", message, name, severity="warning" if update.hooked else None))
        for draft in drafts:
            draft.where = update.event.where
            self.found(draft, rank, update.event)

    def _note_start(self, name: str, firsts: Mapping[int, Update]) -> None:
        starts = [update.before.start for update in firsts.values() if update.before.start]
        if not starts or self.plan.ranks == 1:
            return
        if matches_any(name, self.plan.rank_local):
            self.skip(f"{name} across ranks", "it is listed in rank_local")
        elif len(starts) > 1 and len(set(starts)) == 1:
            self._started_equal.add(name)
        else:
            self.skip(f"{name} across ranks", "it is outside DDP, and the ranks did not start with the same")

    def _peers(self, name: str, by_rank: Mapping[int, T]) -> Iterable[dict[int, T]]:
        """The sets of ranks that should agree on a parameter."""
        groups: dict[tuple[int, ...], dict[int, T]] = defaultdict(dict)
        for rank, value in by_rank.items():
            if (group := self.ranks[rank].groups.get(name, ())) or name in self._started_equal:
                groups[group][rank] = value
        return groups.values()

    def _check_counts(self, name: str, peers: dict[int, list[Update]], step: Step) -> None:
        first = next(iter(peers))
        group, event = self.ranks[first].groups.get(name, ()), peers[first][-1].event
        counts = {
            rank: sum(not update.event.in_join for update in peers.get(rank, ()))
            for rank in group
            if rank in step.completed
        }
        if counts and dissent(counts)[1]:
            fewer = [rank for rank, made in counts.items() if made < max(counts.values())]
            others = numbered("rank", counts.keys() - set(fewer))
            message = f"{numbered('Rank', fewer)} left out an update of {name} that {others} made."
            self._report(name, [Draft("step.skipped", message, name, fewer)], dict.fromkeys(fewer, event))

    def _check_finals(self, finals: dict[int, Final]) -> None:
        by_name: dict[str, dict[int, FinalParameter]] = defaultdict(dict)
        for rank, final in finals.items():
            for parameter in final.parameters:
                by_name[parameter.name][rank] = parameter
        any_optimized = any(each.optimized for by_rank in by_name.values() for each in by_rank.values())
        replaced = {draft.tensor: draft for draft in self.ledger.find("step.replaced-parameter")}
        for name, by_rank in by_name.items():
            for peers in self._peers(name, by_rank):
                if len(peers) > 1:
                    self._report(name, differences.between_finals(name, peers, self.ranks[min(peers)]), finals)
            reached = any(each.reached for each in by_rank.values())
            if any_optimized and reached and not any(each.optimized for each in by_rank.values()):
                message = f"{name} gets gradients, and no optimizer updates it."
                self.ledger.add(Draft("step.not-optimized", message, name, cause=replaced.get(name)))

    def _report(self, name: str, drafts: Iterable[Draft], events: Mapping[int, Event]) -> None:
        """Add differences, each under the first that this parameter or this step showed."""
        self._across_ranks = True
        for draft in drafts:
            rank = draft.ranks[0]
            if name not in self.ranks[rank].groups:
                message = f"{name} is outside DDP and started the same on all ranks. {draft.message}"
                self.found(Draft("step.unsynchronised", message, name, draft.ranks), rank, events[rank])
                return
            draft.where = draft.where or getattr(events[rank], "where", None)
            draft.cause = self._first_difference.get(name) or self._first_of_step.get(draft.code)
            kept = self.found(draft, rank, events[rank])
            if name not in self._first_difference:
                self._first_difference[name] = kept
                self._first_of_step.setdefault(kept.code, kept)


def _aligned(peers: dict[int, list[Update]]) -> Iterator[dict[int, Update]]:
    """The ranks' first updates of the step together, then their second. Those inside Join are counted apart."""
    for in_join in (True, False):
        made = {rank: [each for each in updates if each.event.in_join == in_join] for rank, updates in peers.items()}
        for index in range(max(map(len, made.values()))):
            if len(aligned := {rank: updates[index] for rank, updates in made.items() if index < len(updates)}) > 1:
                yield aligned
