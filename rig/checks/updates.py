"""Pairs the readings before and after each update, and keeps the final reading of each parameter."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass

from msgspec import structs

from rig.store.events import (
    AfterUpdate,
    BeforeUpdate,
    Event,
    Final,
    FinalParameter,
    Reduced,
    Restored,
    Updated,
    Updating,
    Wrapping,
)
from rig.store.steps import Step

Finals = dict[str, dict[int, tuple[Final, FinalParameter]]]  # by name and rank


@dataclass
class Update:
    """One rank's update of one parameter."""

    event: Updating
    before: BeforeUpdate
    after: AfterUpdate | None = None  # None: the optimizer did not return
    hooked: bool = False
    unreduced: Collection[str] = ()  # the gradients that DDP's last reduction left exactly as they were

    @property
    def settings(self) -> dict[str, str]:
        groups, index = self.event.groups, self.before.group
        return {"optimizer": self.event.optimizer, **(groups[index] if 0 <= index < len(groups) else {})}


@dataclass(frozen=True)
class PairedStep(Step):
    updates: dict[str, dict[int, list[Update]]]
    repeats: int = 0  # the steps just before it that the checks have not seen. They and it repeat the last one seen
    resharded: Set[int] = frozenset()  # the ranks that begin to train a sharded model, which no `Wrapping` announces

    def each_update(self) -> Iterator[tuple[int, Update]]:
        return ((rank, each) for by_rank in self.updates.values() for rank, made in by_rank.items() for each in made)


def updates_of(step: Step) -> dict[str, dict[int, list[Update]]]:
    """By parameter, then by rank, in the order in which they were made."""
    by_name: dict[str, dict[int, list[Update]]] = defaultdict(lambda: defaultdict(list))
    for rank, events in step.events.items():
        open_updates: dict[str, Update] = {}
        unreduced: set[str] = set()
        for event in events:
            if isinstance(event, Reduced) and event.by == "DDP":
                unreduced = {each.name for each in event.gradients if each.local == each.reduced}
            elif isinstance(event, Updating):
                for before in event.parameters:
                    open_updates[before.name] = update = Update(event, before, unreduced=unreduced)
                    by_name[before.name][rank].append(update)
            elif isinstance(event, Updated):
                for after in event.parameters:
                    if (opened := open_updates.pop(after.name, None)) is not None:
                        opened.after, opened.hooked = after, event.hooked
    return by_name


class FinalReadings:
    def __init__(self) -> None:
        self.latest: Finals = defaultdict(dict)
        self.replaced: Finals = {}  # those whose names went to a new model in DDP in this step
        self.interim: Finals = {}  # those from before a load, of the parameters that train on in this step
        # By rank and name, until an update follows: a reading of the trained weights, and whether a load came after it.
        self._of_trained: defaultdict[int, dict[str, tuple[Final, FinalParameter, bool]]] = defaultdict(dict)
        self._in_ddp: set[tuple[int, str]] = set()  # by rank and name

    def see(self, step: PairedStep) -> None:
        replaced: Finals = defaultdict(dict)
        self.interim = {}
        for rank, event in step.of(Event):
            self._follow_loads(rank, event, step)
            if isinstance(event, Final):
                for each in event.parameters:
                    _, earlier = self.latest[each.name].get(rank, (None, None))
                    if earlier is None or _supersedes(each, earlier):
                        if earlier and not each.anew:  # on some ranks the optimizer may have been freed since
                            each = structs.replace(each, state=each.state or earlier.state)
                        self.latest[each.name][rank] = (event, each)
            elif isinstance(event, Updating):
                self._in_ddp -= {(rank, each.name) for each in event.parameters if each.start is not None}
            elif isinstance(event, Wrapping) and event.ranks:
                for name in event.carried:
                    if (rank, name) in self._in_ddp and rank in self.latest.get(name, ()):
                        replaced[name][rank] = self.latest[name].pop(rank)
                    self._in_ddp.add((rank, name))
        self.replaced = {name: by_rank for name, by_rank in replaced.items() if len(by_rank) > 1}

    def _follow_loads(self, rank: int, event: Event, step: PairedStep) -> None:
        """A reading says nothing about a new model or wrapper, which may share the name among other ranks.

        Without a load, it was made for the garbage collector, which runs at another point on each rank.
        """
        own = self._of_trained[rank]
        if isinstance(event, Final):
            own.update({each.name: (event, each, False) for each in event.parameters if each.anew and each.weights})
        elif own and isinstance(event, Restored):
            own.update({name: (*own[name][:2], True) for name in event.names if name in own})
        elif own and isinstance(event, Wrapping):
            for name in event.carried:
                own.pop(name, None)
        elif own and isinstance(event, Updating):
            for each in (each for each in event.parameters if each.name in own):
                final, reading, loaded = own.pop(each.name)
                if loaded and each.start is None and rank not in step.resharded:
                    self.interim.setdefault(each.name, {})[rank] = final, reading


def _supersedes(later: FinalParameter, earlier: FinalParameter) -> bool:
    """A reading of the trained weights counts more than one after a write, unless training went on after the write."""
    if later.anew or later.weights:
        return True
    trained_on = later.gradient_pending and not earlier.gradient_pending
    return bool(later.rewritten) and (not earlier.weights or trained_on or not later.finite)
