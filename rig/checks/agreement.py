"""Compares the ranks' updates of each parameter."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from rig.checks import differences
from rig.checks.check import Check
from rig.checks.finding_log import RawFinding
from rig.checks.ranks import split_by_majority
from rig.checks.updates import Update
from rig.patterns import matches_any
from rig.report.wording import numbered
from rig.store.events import Event, Final, FinalParameter, Parted
from rig.store.reader import Step

T = TypeVar("T")


class Agreement:
    def __init__(self, check: Check) -> None:
        self._check, self._ranks, self._log = check, check.ranks, check.log
        self._first_difference: dict[str, RawFinding] = {}
        self._first_of_step: dict[str, RawFinding] = {}  # by code
        self._started_equal: set[str] = set()  # of the parameters outside DDP
        self._compared: set[str] = set()
        self._parted: set[str] = set()
        self._shared: set[str] = set()  # updated, and not listed in rank_local

    def see(self, step: Step, updates: dict[str, dict[int, list[Update]]]) -> None:
        self._first_of_step.clear()
        for _, parted in step.of(Parted):
            self._parted.update(parted.names)
            self._check.skip("agreement across ranks", "local SGD lets them differ between its averagings")
        updates = {name: by_rank for name, by_rank in updates.items() if name not in self._parted}
        for name, by_rank in updates.items() if len(self._ranks) > 1 else ():
            self._note_start(name, {rank: made[0] for rank, made in by_rank.items()})
            for peers in self._peers(name, by_rank):
                self._check_counts(name, peers, step)
                for aligned in _aligned(peers):
                    self._compared.add(name)
                    events = {rank: update.event for rank, update in aligned.items()}
                    self._report(name, differences.between_updates(name, aligned, self._ranks[min(aligned)]), events)

    def compare_finals(self, finals: Mapping[str, Mapping[int, tuple[Final, FinalParameter]]]) -> None:
        self._first_of_step.clear()
        for name, by_rank in finals.items():
            read = {rank: each for rank, (_, each) in by_rank.items() if each.weights or each.rewritten}
            events = {rank: event for rank, (event, _) in by_rank.items()}
            for peers in () if name in self._parted else self._peers(name, read):
                if len({each.turn for each in peers.values()}) > 1:
                    self._check.skip(f"{name} at the end", "the ranks made different numbers of updates")
                elif len(peers) > 1 and all(each.weights for each in peers.values()):
                    self._report(name, differences.between_finals(name, peers, self._ranks[min(peers)]), events)
                elif name not in self._first_difference:
                    self._report(name, differences.after_last_update(name, peers), events)

    def finish(self) -> None:
        if not self._compared and not self._parted:
            why = "there is one process" if len(self._ranks) == 1 else "no update was made on two ranks that share it"
            self._check.skip("agreement across ranks", why)
        unsynchronised = {raw.tensor for raw in self._log.find("step.unsynchronised")}
        if self._shared and self._compared <= unsynchronised and self._check.ran_to_the_end:
            self._log.incomplete_families.add("step")
            message = "No parameter is synchronised across ranks, so each trains a model of its own."
            if self._check.plan.strategy == "ddp":
                self._log.add(RawFinding("run.nothing-compared", message, case="With strategy dp or ddp"))
            elif not unsynchronised:
                self._log.add(RawFinding("step.unsynchronised", message))

    def _note_start(self, name: str, firsts: Mapping[int, Update]) -> None:
        if name not in self._shared and not matches_any(name, self._check.plan.rank_local):
            self._shared.add(name)
        if not (starts := {rank: update.before.start for rank, update in firsts.items() if update.before.start}):
            return
        self._started_equal.discard(name)  # an earlier model's
        gradients = [gradient for update in firsts.values() if (gradient := update.before.gradient) and gradient.peak]
        if name not in self._shared:
            self._check.skip(f"{name} across ranks", "it is listed in rank_local")
        elif len(starts) > 1 and not (others := split_by_majority(starts)[1]):
            self._started_equal.add(name)
        elif len(starts) > 1 and len(gradients) == len(firsts) and len({each.fingerprint for each in gradients}) == 1:
            message = f"The ranks share the gradient of {name}, which is outside DDP, but start from different weights."
            raw = RawFinding("step.unsynchronised", message, name, others, case="If gradients are reduced by hand")
            self._check.found(raw, others[0], firsts[others[0]].event)
        else:
            self._check.skip(f"{name} across ranks", "it is outside DDP, and the ranks did not start with the same")

    def _peers(self, name: str, by_rank: Mapping[int, T]) -> Iterable[dict[int, T]]:
        """The sets of ranks that should agree on a parameter."""
        groups: dict[int, dict[int, T]] = defaultdict(dict)
        for rank, value in by_rank.items():
            if (group := self._ranks[rank].groups.get(name)) or name in self._started_equal:
                groups[group[0] if group else -1][rank] = value
        return groups.values()

    def _check_counts(self, name: str, peers: dict[int, list[Update]], step: Step) -> None:
        first = next(iter(peers))
        group, event = self._ranks[first].groups.get(name, ()), peers[first][-1].event
        counts = {
            rank: sum(not update.event.in_join for update in peers.get(rank, ()))
            for rank in group
            if rank in step.completed
        }
        if len(set(counts.values())) > 1:
            most = max(counts.values())
            fewer = [rank for rank, made in counts.items() if made < most]
            others = numbered("rank", counts.keys() - set(fewer))
            past_ddp = not any(update.event.reductions for made in peers.values() for update in made)
            if past_ddp and step.events.keys().isdisjoint(fewer):
                self._check.skip("updates outside DDP, across ranks", "the other ranks had ended their training")
                return
            message = f"{numbered('Rank', fewer)} left out an update of {name} that {others} made."
            self._report(name, [RawFinding("step.skipped", message, name, fewer)], dict.fromkeys(fewer, event))

    def _report(self, name: str, raw_findings: Iterable[RawFinding], events: Mapping[int, Event]) -> None:
        """Add differences, each under the first that this parameter or this step showed."""
        for raw in raw_findings:
            rank = raw.ranks[0]
            if name not in self._ranks[rank].groups:
                message = f"{name} is outside DDP and started the same on all ranks. {raw.message}"
                self._check.found(RawFinding("step.unsynchronised", message, name, raw.ranks), rank, events[rank])
                return
            raw.where = raw.where or getattr(events[rank], "where", None)
            raw.cause = self._first_difference.get(name) or self._first_of_step.get(raw.code) or self._unreduced()
            kept = self._check.found(raw, rank, events[rank])
            if name not in self._first_difference:
                self._first_difference[name] = kept
                self._first_of_step.setdefault(kept.code, kept)

    def _unreduced(self) -> RawFinding | None:
        """A gradient that DDP waited for in vain leaves the others unaveraged too."""
        return self._log.first_error("gradient.unreached", "gradient.sparse-unused")


def _aligned(peers: dict[int, list[Update]]) -> Iterator[dict[int, Update]]:
    """The ranks' first updates of the step together, then their second. Those inside Join are counted apart."""
    for in_join in (True, False):
        made = {rank: [each for each in updates if each.event.in_join == in_join] for rank, updates in peers.items()}
        for index in range(max(map(len, made.values()))):
            if len(aligned := {rank: updates[index] for rank, updates in made.items() if index < len(updates)}) > 1:
                yield aligned
