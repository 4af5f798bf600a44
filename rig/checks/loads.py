"""Checks that what a load was given has reached the weights and the optimizer by the next update."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rig.checks import values
from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding, Skip
from rig.checks.updates import PairedStep
from rig.checks.values import Parts
from rig.report.wording import listed
from rig.store.events import Checkpoint, Event, Held, Restored, Updating
from rig.store.names import endings, is_optimizer_state, unwrapped
from rig.store.report import Severity

_CODE = "step.lost-on-resume"
_MOST_EVENTS = 64

_Shapes = Mapping[str, tuple[int, ...]]
_Key = tuple[str, str]  # a parameter's name, and the key in its optimizer state or "" for the weights


@dataclass
class _Loads:
    """What one rank loaded between two updates, and what it then held."""

    events: list[Restored | Checkpoint]
    held: Held

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [each for each in self.events if isinstance(each, Checkpoint)]

    def restored(self, what: str, after: Event | None = None) -> list[Restored]:
        start = next((at + 1 for at, each in enumerate(self.events) if each is after), 0)
        return [each for each in self.events[start:] if isinstance(each, Restored) and each.what == what]

    def names(self, what: str, after: Event | None = None) -> set[str]:
        return {name for each in self.restored(what, after) for name in each.names}


class LoadCheck(JournalCheck):
    """Fine-tuning leaves out some weights on purpose, so a finding needs a sign that they were meant to be loaded."""

    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._events = {rank: deque[Restored | Checkpoint](maxlen=_MOST_EVENTS) for rank in self.ranks}
        self._trained: set[str] = set()

    def see(self, step: PairedStep) -> Outputs:
        rounds: dict[int, dict[int, _Loads]] = defaultdict(dict)
        for rank, events in step.events.items():
            turn = 0
            for event in events:
                if isinstance(event, Restored) or (isinstance(event, Checkpoint) and event.how == "loaded"):
                    self._events[rank].append(event)
                elif isinstance(event, Held):
                    rounds[turn][rank], turn = _Loads(list(self._events[rank]), event), turn + 1
                if isinstance(event, Held | Updating):
                    self._events[rank].clear()
        for by_rank in rounds.values():
            rank, first = next(iter(by_rank.items()))
            for each in self._check(by_rank):
                yield self.at(rank, first.held, each) if isinstance(each, RawFinding) else each
        self._trained.update(step.updates)

    def _check(self, by_rank: dict[int, _Loads]) -> Outputs:
        for rank, loads in by_rank.items():
            restored = loads.names("weights")
            for event in loads.restored("weights"):
                missing = {name: shape for name, shape in event.missing.items() if name not in restored}
                nothing = len(missing) == len(event.missing) and not event.names
                for raw in _left_out(missing, event.unused, loads.names("state"), nothing):
                    yield replace(raw, ranks=[rank], where=event.where)
            yield from (replace(raw, ranks=[rank]) for raw in _rates(loads))
        if by_rank := {rank: loads for rank, loads in by_rank.items() if loads.checkpoints}:
            yield from self._check_checkpoints(by_rank)

    def _check_checkpoints(self, by_rank: dict[int, _Loads]) -> Outputs:
        first = next(iter(by_rank.values()))
        held = values.gather(
            {rank: each.held.values for rank, each in by_rank.items()}, lambda e: (e.name or "", e.state)
        )
        aliases = {name: each.aliases for rank in by_rank for name, each in self.ranks[rank].tensors.items()}
        targets, read = _Targets(held, aliases), _read(by_rank)
        results: dict[_Key, list[bool | None]] = defaultdict(list)
        with_state = {name for each in by_rank.values() for name in each.names("state")}
        for parts in read:
            value = parts[0][1]
            own = {(each.name, each.state) for _, each in parts if each.name} & held.keys()
            equal = {key: values.are_equal(parts, held[key]) for key in own or targets.of(value.key, value.shape)}
            for key, each in equal.items():
                # Of several models with the same names, one that is not being resumed may be meant to get none.
                if each is not False or key[0] in with_state or not any(equal.values()):
                    results[key].append(each)
        with_state |= {name for name, state in results if state}
        arrived = {key for key, each in results.items() if any(each)}
        lost = [key for key in held if key in results and key not in arrived and None not in results[key]]
        yield Count(len(arrived) + len(lost))
        if len(arrived) + len(lost) < len(results):
            yield Skip("some tensors of a checkpoint after the load", "their shapes or parts are not the model's")
        nothing = not any(not key[1] and len(held[key][0][1].shape) > 1 for key in arrived)
        lost = [key for key in lost if key[0] in with_state or (nothing and key[0] not in self._trained)]
        if lost:
            yield _not_applied(lost, by_rank, with_state)

        given = {name for name, state in results if not state}
        asked = {each.key for parts in read for _, each in parts}
        events = [event for each in by_rank.values() for event in each.checkpoints]
        unread = {key: shape for each in events for key, shape in each.unread.items() if key not in asked}
        absent = {key: shape for each in events for key, shape in each.absent.items() if key not in asked}
        missing = targets.weights(absent)
        restored = {name for each in by_rank.values() for name in each.names("weights")}
        missing |= {
            name: shape
            for name, shape in targets.weights(unread).items()
            if name in with_state and name not in restored
        }
        missing = {name: shape for name, shape in missing.items() if name not in given}
        weights = {key: shape for key, shape in unread.items() if not is_optimizer_state(key)}
        for raw in _left_out(missing, weights, with_state, nothing=not given):
            yield replace(raw, where=first.checkpoints[-1].where)


class _Targets:
    """Finds the weights or the optimizer state that a checkpoint's key stands for."""

    def __init__(self, held: Mapping[_Key, Parts], aliases: Mapping[str, tuple[str, ...]]) -> None:
        self._known: dict[tuple[str, bool, tuple[int, ...]], list[_Key]] = defaultdict(list)
        for (name, state), parts in held.items():
            for alias in map(unwrapped, (name, *aliases.get(name, ()))):
                for shape in {each.shape for _, each in parts}:
                    self._known[f"{alias}.{state}" if state else alias, bool(state), shape].append((name, state))

    def of(self, key: str, shape: tuple[int, ...]) -> list[_Key]:
        found = (self._known.get((each, state, shape)) for each in endings(key) for state in (False, True))
        return next(filter(None, found), [])

    def weights(self, shapes: _Shapes) -> dict[str, tuple[int, ...]]:
        return {name: shape for key, shape in shapes.items() for name, state in self.of(key, shape) if not state}


def _read(by_rank: dict[int, _Loads]) -> list[Parts]:
    """Each tensor of each load."""
    calls: dict[int, dict[int, Checkpoint]] = defaultdict(dict)
    for rank, loads in by_rank.items():
        for turn, event in enumerate(loads.checkpoints):
            calls[turn][rank] = event
    found = (values.gather({rank: e.values for rank, e in call.items()}, lambda e: e.key) for call in calls.values())
    return [parts for tensors in found for parts in tensors.values()]


def _not_applied(lost: list[_Key], by_rank: dict[int, _Loads], with_state: set[str]) -> RawFinding:
    """After a later `load_state_dict`, the script may have changed them on purpose."""
    (name, state), first = lost[0], next(iter(by_rank.values()))
    what = "state" if state else "weights"
    applied = any(name in each.names(what, each.checkpoints[0]) for each in by_rank.values())
    in_place = any(
        v.name == name for each in by_rank.values() for e in each.checkpoints for v in e.values if v.state == state
    )
    described = listed(f"{state} of {name}" if state else name for name, state in lost)
    why = "Something has overwritten them since." if applied or in_place else "They were read into copies."
    message = f"At the next update, {described} did not have the values that dcp.load had read. {why}"
    severity: Severity = "error" if name in with_state and not applied and not in_place else "warning"
    return RawFinding(
        _CODE, message, name, list(by_rank), where=first.checkpoints[-1].where, severity=severity, case="With dcp.load"
    )


def _left_out(missing: _Shapes, unused: _Shapes, with_state: set[str], nothing: bool) -> Iterator[RawFinding]:
    """`missing` has the parameters that got no weights, and `unused` the keys that no parameter took."""
    by_ending = {(ending, shape): key for key, shape in unused.items() for ending in endings(key)}
    by_name = {(unwrapped(key), shape): key for key, shape in unused.items()}
    renamed = {
        name: key
        for name, shape in missing.items()
        for key in (by_ending.get((unwrapped(name), shape)), *(by_name.get((each, shape)) for each in endings(name)))
        if key
    }
    if renamed:
        name, key = next(iter(renamed.items()))
        names, why = list(renamed), f"The checkpoint has {name} under the key {key}."
    elif names := [name for name in missing if name in with_state]:
        why = "The optimizer's state was restored, so the run is being resumed."
    elif nothing and unused and missing:
        names, why = list(missing), f"The checkpoint's keys are {listed(unused)}."
    else:
        return
    message = f"The load restored {'no weights at all' if nothing else f'nothing for {listed(names)}'}. {why}"
    severity: Severity = "error" if nothing and renamed else "warning"
    yield RawFinding(_CODE, message, names[0], severity=severity, case="If keys do not match")


def _rates(loads: _Loads) -> Iterator[RawFinding]:
    """dcp.load fills tensors in place, but puts numbers only into the dict that it was given."""
    for event in loads.checkpoints:
        for before, read in () if loads.restored("state", after=event) else event.rates:
            if before in loads.held.rates and read not in loads.held.rates:
                message = f"dcp.load read a learning rate of {read:g}, but the optimizer still has {before:g}."
                yield RawFinding(_CODE, message, where=event.where, severity="warning", case="With dcp.load")
