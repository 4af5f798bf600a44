"""Checks that a checkpoint takes all that the ranks give it, and gives the same back."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from rig.checks import values
from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.updates import PairedStep
from rig.checks.values import Parts
from rig.report.wording import count, listed, numbered
from rig.store.events import Checkpoint, Parted, Unconsolidated, Value
from rig.store.names import endings, is_optimizer_state, unwrapped

_CODE = "step.lost-on-save"
_MOST_KEPT = 8


class SaveCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._saved: dict[str, dict[str, Parts]] = {}  # the latest checkpoints, by path and key
        self._local_sgd = False

    def see(self, step: PairedStep) -> Outputs:
        self._local_sgd |= any(step.of(Parted))
        for rank, event in step.of(Unconsolidated):
            message = (
                f"ZeroRedundancyOptimizer's state_dict() has the other ranks' state as it was "
                f"{count(event.updates, 'update')} ago, when it was last consolidated."
            )
            raw = RawFinding(_CODE, message, event.name, where=event.where, case="With ZeroRedundancyOptimizer")
            yield self.at(rank, event, raw)
        for events in _calls(step):
            rank, first = next(iter(events.items()))
            tensors = values.gather({rank: each.values for rank, each in events.items()}, lambda each: each.key)
            found = self._check_save(events, tensors) if first.how == "saved" else self._check_load(first, tensors)
            for each in found:
                yield self.at(rank, first, replace(each, where=first.where)) if isinstance(each, RawFinding) else each

    def _check_save(self, events: dict[int, Checkpoint], tensors: dict[str, Parts]) -> Outputs:
        rank, first = next(iter(events.items()))
        if first.path is not None:
            self._saved.pop(first.path, None)
            self._saved = dict([*self._saved.items(), (first.path, tensors)][-_MOST_KEPT:])
        empty = first.optimizer and not any(map(is_optimizer_state, tensors))
        if empty and first.with_state:
            message = f"The checkpoint has an optimizer's settings, but none of its state, as for {first.with_state}."
            yield RawFinding(_CODE, message, first.with_state, case="If the state is empty")
        if len(first.ranks) > 1 and not self._local_sgd:
            known = {
                unwrapped(name): name for name, each in self.ranks[rank].tensors.items() if each.role == "parameter"
            }
            trained = {key: parts for key, parts in tensors.items() if _is_trained(parts, known, first.optimizer)}
            yield Count(len(trained))
            yield from _collisions(trained, known)

    def _check_load(self, event: Checkpoint, tensors: dict[str, Parts]) -> Outputs:
        if (saved := self._saved.get(event.path or "")) is None:
            yield Skip("a checkpoint against the training that saved it", "it is not among this run's latest saves")
            return
        common = {key: parts for key, parts in tensors.items() if key in saved and _name(parts, saved[key])}
        equal = {key: values.are_equal(parts, saved[key]) for key, parts in common.items()}
        yield Count(sum(each is not None for each in equal.values()))
        if changed := [key for key, each in equal.items() if each is False]:
            message = f"The load gave other values for {listed(changed)} than this run saved there."
            yield RawFinding("step.lost-on-resume", message, _name(common[changed[0]], saved[changed[0]]))
        names = {key: (_name(saved[key]), _name(parts)) for key, parts in common.items() if is_optimizer_state(key)}
        pairs = [(source, target) for source, target in names.values() if source and target]
        targets = {unwrapped(target) for _, target in pairs}
        for source, target in pairs:
            if unwrapped(source) != unwrapped(target) and unwrapped(source) in targets:
                message = (
                    f"{target} got the optimizer state that was saved for {source}. "
                    "The state is stored by position, and the optimizer's parameters are now in another order."
                )
                yield RawFinding("step.lost-on-resume", message, target, severity="error", case="With dcp.load")
                return


def _calls(step: PairedStep) -> Iterator[dict[int, Checkpoint]]:
    """The ranks' records of each save or load, in the order of the calls."""
    calls: dict[object, dict[int, Checkpoint]] = defaultdict(dict)
    made: Counter[object] = Counter()
    for rank, event in step.of(Checkpoint):
        made[rank, (call := (event.how, event.path, event.ranks))] += 1
        calls[call, made[rank, call]][rank] = event
    return iter(calls.values())


def _name(*tensors: Parts) -> str | None:
    return next((each.name for parts in tensors for _, each in parts if each.name), None)


def _is_trained(parts: Parts, parameters: dict[str, str], optimizer: bool) -> bool:
    """Other tensors, such as batch statistics, may differ by rank."""
    key = parts[0][1].key
    return bool(_name(parts)) or (optimizer and is_optimizer_state(key)) or any(e in parameters for e in endings(key))


def _collisions(tensors: dict[str, Parts], parameters: dict[str, str]) -> Iterator[RawFinding]:
    """Of the ranks that have the same part of a key, torch lets only one write."""
    found: dict[str, list[int]] = {}
    for key, parts in tensors.items():
        firsts: dict[str, tuple[int, Value]] = {}
        for rank, value in parts:
            other, first = firsts.setdefault(value.part, (rank, value))
            if not values.is_equal(first, value):
                found.setdefault(key, [other]).append(rank)
    if found:
        key, ranks = next(iter(found.items()))
        name = _name(tensors[key]) or next((parameters[each] for each in endings(key) if each in parameters), key)
        message = (
            f"{numbered('Rank', ranks)} save different values under the same key: {listed(found)}. "
            "The checkpoint takes them for replicas, and keeps only one rank's."
        )
        yield RawFinding(_CODE, message, name, sorted(set(ranks)))
