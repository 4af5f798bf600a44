"""Checks that the ranks make the same updates, and end with the same weights and optimizer state."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from rig.checks import differences, shares
from rig.checks.averaging import REMEMBERED, Averaging
from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Inconclusive, RawFinding, Skip
from rig.checks.ranks import RankState, split_by_majority
from rig.checks.updates import Finals, PairedStep, Update
from rig.config.schema import DISTRIBUTED
from rig.patterns import matches_any
from rig.report.wording import count, listed, numbered
from rig.store.events import Event, Parted

T = TypeVar("T")

_BY_HAND = "Without DDP, or for a shard"
_REDUCED = "If gradients are reduced by hand"
_NEVER_MEANT = (_REDUCED, "In a tensor-parallel group")
_LOCAL_SGD = (
    "local SGD lets the ranks differ until it combines them, and the rig does not check that this is their mean"
)


class AgreementCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first_difference: dict[str, RawFinding] = {}  # by parameter
        self._first_of_step: dict[str, RawFinding] = {}  # by code
        self._apart: dict[str, RawFinding] = {}  # the copies that differ, of those that no wrapper manages
        self._held_back: dict[str, list[RawFinding]] = {}  # the differences that began under `no_sync`
        self._own_state: set[str] = set()
        self._averaging = Averaging()
        self._compared: set[str] = set()
        self._local_sgd: set[str] = set()
        self._shared: set[str] = set()  # updated, and not listed in rank_local
        self._unsynchronised: set[str] = set()
        self._periods: dict[str, int] = {}  # of the tables that are read a part at a time
        self._any_update = False
        self._unequal_shares = False

    def see(self, step: PairedStep) -> Outputs:
        yield from self._compare_finals(self.context.finals.replaced)
        yield from self._compare_finals(self._comparable(self.context.finals.interim), "Before a load in mid-training")
        self._first_of_step.clear()
        for _, update in step.each_update():
            self._any_update |= update.after is not None
            if update.before.period > 1:
                self._periods[update.before.name] = update.before.period
        for _, parted in step.of(Parted):
            self._local_sgd.update(parted.names)
            yield Skip("agreement across ranks", _LOCAL_SGD)
        for name, by_rank in step.updates.items():
            if len(self.ranks) == 1 or name in self._local_sgd:
                continue
            if sharding := self.ranks[next(iter(by_rank))].shardings.get(name):
                self._compared.add(name)  # with the other shards, by their own check
            if not sharding or (len(sharding.ranks) < len(self.ranks) and self._across_meshes(name, by_rank)):
                yield from self._compare_copies(name, by_rank)
            for peers in self._peers(name, by_rank):
                yield from self._compare_counts(name, peers, step)
                for aligned in self._aligned(peers):
                    yield from self._note_compared(name, aligned)
                    found = differences.between_updates(name, aligned, self.ranks[min(aligned)])
                    yield from self._report_updates(name, self._beyond_own_state(name, found), aligned)
        self._compare_renamed(step)
        self._averaging.see(step, self._apart, self._copies)
        self._averaging.see(step, self._held_back, lambda name, by_rank: list(self._peers(name, by_rank)))
        for name in list(self._held_back):
            if name in self._averaging.names:
                self._held_back.pop(name)
                self._local_sgd.add(name)
                yield Skip("agreement across ranks", _LOCAL_SGD)
            elif step.number - (self._held_back[name][0].step or 0) > REMEMBERED:
                yield from self._held_back.pop(name)

    def is_steady(self, step: PairedStep) -> bool:
        """Until copies that have diverged are known to be averaged, all of their weights are remembered."""
        return not self._held_back and self._apart.keys() <= self._averaging.names

    def finish(self) -> Outputs:
        finals = self.context.finals.latest
        yield from (raw for held in self._held_back.values() for raw in held)
        yield from self._compare_finals(finals)
        apart, undecided = list(self._report_apart()), list(self._report_undecided())
        coverage = list(self._check_coverage(finals)) if self._any_update else []
        unwrapped = next((each for each in coverage if isinstance(each, RawFinding)), None)
        for each in apart:  # without any wrapper, that is the cause
            yield replace(each, cause=each.cause or unwrapped) if isinstance(each, RawFinding) else each
        yield from (*undecided, *coverage)
        if self._unequal_shares:
            yield shares.UNEQUAL
        if self._periods:
            read = (
                each.weights or each.rewritten for name in self._periods for _, each in finals.get(name, {}).values()
            )
            at_end = ", and all at the end" if self.context.finished and all(read) else ""
            reason = f"in large tables each row is read once in {count(max(self._periods.values()), 'update')}{at_end}"
            yield Skip("rows without a gradient, at every step", reason)

    def _check_coverage(self, finals: Finals) -> Outputs:
        if not self._compared and not self._local_sgd:
            why = "there is one process" if len(self.ranks) == 1 else "no update was made on two ranks that share it"
            yield Skip("agreement across ranks", why)
        if self._shared and self._compared <= self._unsynchronised and self.context.finished:
            yield Inconclusive("step")
            message = "No parameter is synchronised across ranks, so each rank trains its own model."
            if self.plan.strategy in DISTRIBUTED:
                yield RawFinding("run.nothing-compared", message, case="With strategy dp or ddp")
            elif not self._unsynchronised and not any(map(_may_synchronise, self.ranks.values())):
                yield RawFinding("step.unsynchronised", message, case=None if self.ranks[0].wrapping else _BY_HAND)
        for name, by_rank in finals.items():  # no update reads a frozen weight, so only its final reading is compared
            shared = any(len(self.ranks[rank].groups.get(name, ())) > 1 for rank in by_rank)
            if shared and any(not (each.weights or each.rewritten or each.optimized) for _, each in by_rank.values()):
                yield Skip("weights that no optimizer holds", "some were freed after the last update")

    def _comparable(self, interim: Finals) -> Finals:
        """A load makes the ranks equal, and may spread a wrong row that no update has read yet."""
        return {
            name: by_rank
            for name, by_rank in interim.items()
            if name not in self._first_difference and len({each.turn for _, each in by_rank.values()}) == 1
        }

    def _compare_finals(self, finals: Finals, when: str = "At the end of training") -> Outputs:
        self._first_of_step.clear()
        for name, by_rank in finals.items():
            read = {rank: each for rank, (_, each) in by_rank.items() if each.weights or each.rewritten}
            events = {rank: event for rank, (event, _) in by_rank.items()}
            groups = [(True, each) for each in self._peers(name, read)] + [(False, e) for e in self._copies(name, read)]
            for wrapped, peers in () if name in self._local_sgd else groups:
                found: Iterable[RawFinding] = ()
                if len({each.turn for each in peers.values()}) > 1:
                    yield Skip(f"{name} at the end", "the ranks made different numbers of updates")
                elif len(peers) > 1 and all(each.weights for each in peers.values()):
                    found = differences.between_finals(name, peers, self.ranks[min(peers)], when)
                    found = self._beyond_own_state(name, found)
                elif name not in self._first_difference:
                    found = differences.after_last_update(name, peers)
                if wrapped:
                    yield from self._report(name, found, events)
                else:
                    self._note_difference(name, found, {rank: events[rank] for rank in peers})

    def _compare_starts(self, name: str, firsts: Mapping[int, Update]) -> Outputs:
        copies = self.context.copies
        starts, gradients = copies.starts[name], {rank: update.before.gradient for rank, update in firsts.items()}
        if (earlier := self._apart.pop(name, None)) and name not in self._averaging.names:  # an earlier model's
            yield earlier
        self._averaging.forget(name)
        for peers in self._copies(name, starts):
            if others := split_by_majority(peers)[1]:
                applied = {
                    each.fingerprint if (each := gradients[rank]) and each.peak and each.fingerprint else rank
                    for rank in peers
                }
                message = (
                    f"Nothing synchronises {name}, and it starts from other weights on {numbered('rank', others)}."
                )
                case = self._case(name, others, peers)
                if len(applied) == 1 and self._blame_original(name):
                    continue
                if len(applied) == 1:
                    message = f"The ranks share the gradient of {name}, but start from different weights."
                    case = _REDUCED
                raw = RawFinding("step.unsynchronised", message, name, others, case=case, independent=True)
                self._note_apart(self.at(others[0], firsts[others[0]].event, raw))

    def _blame_original(self, copy: str) -> bool:
        """An outer optimizer may hold copies of the model's first weights. Then it is the model that began apart."""
        starts = self.context.copies.starts
        name = next((each for each in self._apart if each != copy and starts.get(each) == starts[copy]), None)
        if name is None or self._apart[name].case == _REDUCED:
            return False
        message = f"The ranks share the gradient of a copy of {name}, but start from different weights."
        self._apart[name] = replace(self._apart[name], message=message, case=_REDUCED)
        self._apart[copy] = replace(self._apart[name], tensor=copy, message=f"So does that copy, {copy}.")
        return True

    def _compare_copies(self, name: str, by_rank: Mapping[int, list[Update]]) -> Outputs:
        if name not in self._shared and matches_any(name, self.plan.rank_local):
            if name in self.context.copies.new or name not in self.context.copies.starts:
                yield Skip(f"{name} across ranks", "it is listed in rank_local")
            return
        self._shared.add(name)
        if name in self.context.copies.new:
            yield from self._compare_starts(name, {rank: made[0] for rank, made in by_rank.items()})
        for peers in self._copies(name, by_rank):
            for aligned in self._aligned(peers):
                yield from self._note_compared(name, aligned)
                found = differences.between_updates(name, aligned, self.ranks[min(aligned)])
                events = {rank: update.event for rank, update in aligned.items()}
                self._note_difference(name, self._beyond_own_state(name, found), events)

    def _note_compared(self, name: str, updates: Mapping[int, Update]) -> Outputs:
        self._compared.add(name)
        if differences.has_own_state(updates):
            self._own_state.add(name)
            yield Skip("the state of an optimizer that is not torch's", "each rank keeps its own part")

    def _beyond_own_state(self, name: str, found: Iterable[RawFinding]) -> Iterator[RawFinding]:
        """A state that is divided among the ranks stays so, also in a step that does not change the weights."""
        return (raw for raw in found if raw.code != "step.state-differs" or name not in self._own_state)

    def _compare_renamed(self, step: PairedStep) -> None:
        for names in (each for each in self.context.copies.renamed if self._shared.issuperset(each.values())):
            made = {rank: step.updates.get(name, {}).get(rank, []) for rank, name in names.items()}
            for aligned in self._aligned(made):
                name, events = names[min(aligned)], {rank: update.event for rank, update in aligned.items()}
                label = f"{name} (tied to {listed(sorted({*names.values()} - {name}))})"
                self._note_difference(
                    name, differences.between_updates(label, aligned, self.ranks[min(aligned)]), events
                )

    def _note_difference(self, name: str, found: Iterable[RawFinding], events: Mapping[int, Event]) -> None:
        if name not in self._apart and (raw := next(iter(found), None)):
            message = f"Each rank updates its own copy of {name}. {raw.message.partition('. ')[0].rstrip('.')}."
            raw = RawFinding("step.unsynchronised", message, name, raw.ranks, case=self._case(name, raw.ranks, events))
            self._note_apart(self.at(raw.ranks[0], events[raw.ranks[0]], raw))

    def _note_apart(self, raw: RawFinding) -> None:
        """It is reported at the end, since the script may yet average the copies."""
        self._apart.setdefault(raw.tensor or "", raw)

    def _case(self, name: str, others: Sequence[int], peers: Iterable[int]) -> str | None:
        copies, rank, agreeing = self.context.copies, others[0], {*peers} - {*others}
        if name in self.ranks[rank].shardings:
            return "With a device mesh"
        if agreeing.intersection(copies.tensor_group(rank)):
            return "In a tensor-parallel group"
        if agreeing.intersection(copies.pipeline(rank)):
            return "Between pipeline stages"
        return None if self.ranks[rank].wrapping and not copies.regions(name, rank) else _BY_HAND

    def _report_apart(self) -> Outputs:
        """In a step, an unequal start comes first: it makes the gradients of other parameters differ."""
        firsts: dict[str | None, RawFinding] = {}
        for name, raw in sorted(self._apart.items(), key=lambda item: (item[1].step or 0, not item[1].independent)):
            if name in self._averaging.names:
                self._local_sgd.add(name)
                yield Skip("agreement across ranks", _LOCAL_SGD)
            else:
                self._unsynchronised.add(name)
                raw = raw.as_error(
                    raw.case in _NEVER_MEANT or self.context.copies.is_reduced(name) or self._is_left_out(raw)
                )
                first = firsts.setdefault(raw.case, raw)
                yield raw if first is raw or first.step != raw.step else replace(raw, cause=first)

    def _is_left_out(self, raw: RawFinding) -> bool:
        """The ranks gave it the same start, and DDP synchronises the rest of what they train."""
        starts = self.context.copies.starts.get(raw.tensor or "", {})
        return raw.case is None and len(set(starts.values())) == 1 and bool(self._compared - self._apart.keys())

    def _report_undecided(self) -> Outputs:
        copies = self.context.copies
        for name, starts in copies.starts.items():
            if any(copies.is_part(name, rank) for rank in starts):
                self._compared.add(name)  # with the other parts, by their own checks
            groups = {copies.of(name, rank) for rank in starts if name not in self.ranks[rank].groups}
            if name in self._shared and None in groups:
                why = "no wrapper manages it, and nothing shows that other ranks hold copies of it"
                yield Skip(f"{name} across ranks", why)
            elif name in self._shared and len(groups) > 1 and not any(copies.is_part(name, rank) for rank in starts):
                yield Skip(
                    "agreement between groups of ranks", "each group trains its own copy, and was compared within"
                )

    def _peers(self, name: str, by_rank: Mapping[int, T]) -> Iterable[dict[int, T]]:
        """The sets of ranks that a wrapper keeps in agreement on a parameter."""
        groups: dict[int, dict[int, T]] = defaultdict(dict)
        for rank, value in by_rank.items():
            if group := self.ranks[rank].groups.get(name):
                groups[group[0]][rank] = value
        return groups.values()

    def _copies(self, name: str, by_rank: Mapping[int, T]) -> list[dict[int, T]]:
        """The sets of ranks that the script itself must keep in agreement on it."""
        if name in self._shared and (across := self._across_meshes(name, by_rank)):
            return across
        groups: dict[int, dict[int, T]] = defaultdict(dict)
        for rank, value in by_rank.items() if name in self._shared else ():
            if group := self.context.copies.of(name, rank):
                groups[group[0]][rank] = value
        return [each for each in groups.values() if len(each) > 1]

    def _across_meshes(self, name: str, by_rank: Mapping[int, T]) -> list[dict[int, T]]:
        return [{rank: by_rank[rank] for rank in each} for each in self.context.copies.across_meshes(name, by_rank)]

    def _aligned(self, peers: dict[int, list[Update]]) -> Iterator[dict[int, Update]]:
        """The ranks' first updates of the step together, then their second. Those inside Join are counted apart."""
        for in_join in (True, False):
            made = {rank: [each for each in own if each.event.in_join == in_join] for rank, own in peers.items()}
            for index in range(max(map(len, made.values()))):
                groups = shares.by_share({rank: own[index] for rank, own in made.items() if index < len(own)})
                self._unequal_shares |= len(groups) > 1
                yield from (each for each in groups if len(each) > 1)

    def _compare_counts(self, name: str, peers: dict[int, list[Update]], step: PairedStep) -> Outputs:
        first = next(iter(peers))
        group = (rank for rank in self.ranks[first].groups.get(name, ()) if rank in step.completed)
        counts = {rank: sum(not update.event.in_join for update in peers.get(rank, ())) for rank in group}
        most = max(counts.values(), default=0)
        if not (fewer := [rank for rank, made in counts.items() if made < most]):
            return
        bypassed_ddp = not any(update.event.reductions for made in peers.values() for update in made)
        if bypassed_ddp and step.events.keys().isdisjoint(fewer):
            yield Skip("updates outside DDP, across ranks", "the other ranks had ended their training")
        else:
            others = numbered("rank", counts.keys() - set(fewer))
            message = f"{numbered('Rank', fewer)} skipped an update of {name} that {others} made."
            raw = RawFinding("step.skipped", message, name, fewer)
            yield from self._report(name, [raw], {fewer[0]: peers[first][-1].event})

    def _report_updates(self, name: str, found: Iterable[RawFinding], updates: Mapping[int, Update]) -> Outputs:
        """After an update under `no_sync`, the script may yet average the weights, as local SGD does."""
        is_first = name not in self._first_difference
        reported = list(self._report(name, found, {rank: update.event for rank, update in updates.items()}))
        if reported and is_first and all(each.event.no_sync for each in updates.values()):
            self._held_back[name] = reported
        elif name in self._held_back:
            self._held_back[name] += [raw for raw in reported if all(raw.key != e.key for e in self._held_back[name])]
        else:
            yield from reported

    def _report(self, name: str, found: Iterable[RawFinding], events: Mapping[int, Event]) -> Iterator[RawFinding]:
        """A difference follows from the parameter's first one, or else from the step's first one of its code."""
        for raw in found:
            rank = raw.ranks[0]
            where = raw.where or getattr(events[rank], "where", None)
            cause = self._first_difference.get(name) or self._first_of_step.get(raw.code)
            yield self.at(rank, events[rank], replace(raw, where=where, cause=cause))
            if name not in self._first_difference:
                self._first_difference[name] = raw
                self._first_of_step.setdefault(raw.code, raw)


def _may_synchronise(state: RankState) -> bool:
    """As when the ranks reduce all gradients, and each updates some parameters for the others."""
    return state.followed.compiled or any(each.what == "gradient" for each in state.followed.shared)
