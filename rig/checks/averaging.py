"""Recognises local SGD and federated averaging: copies that have diverged become equal again, at new values."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping

from rig.checks.updates import PairedStep, Update

REMEMBERED = 256  # updates
_Peers = Callable[[str, Mapping[int, Update]], list[dict[int, Update]]]


class Averaging:
    """To load one rank's weights or a checkpoint also makes copies equal, but discards the other ranks' training."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._held: dict[str, deque[set[str]]] = {}

    def see(self, step: PairedStep, apart: Iterable[str], peers: _Peers) -> None:
        """`apart` has the parameters that have diverged. `peers` splits the ranks into those that hold copies."""
        large, met = {}, False
        for name in (name for name in apart if name in step.updates):
            groups = peers(name, {r: made[0] for r, made in step.updates[name].items()})
            held = self._held.setdefault(name, deque(maxlen=REMEMBERED))
            if any(e.before.period > 1 or e.before.share is not None for group in groups for e in group.values()):
                large[name] = groups
                continue
            if groups and held and all(map(_are_equal, groups)):
                weights = {update.before.swept for group in groups for update in group.values()}
                if all(map(weights.isdisjoint, held)):
                    self.names.add(name)
                    met = True
            elif groups and held and _meet_in_an_update(step.updates[name], groups, held):
                self.names.add(name)
                met = True
            updates = [update for made in step.updates[name].values() for update in made]
            held.append({each.before.swept for each in updates} | {e.after.weights for e in updates if e.after})
        for name, groups in large.items() if met else ():  # only some rows were read, and those can be equal by chance
            (self.names.add if all(map(_are_equal, groups)) else self.names.discard)(name)

    def forget(self, name: str) -> None:
        self.names.discard(name)
        self._held.pop(name, None)


def _meet_in_an_update(
    made: Mapping[int, list[Update]], groups: list[dict[int, Update]], held: Iterable[set[str]]
) -> bool:
    """A second optimizer may apply the average of the ranks' changes, as in DiLoCo."""
    afters = [{each.weights if (each := made[rank][-1].after) else str(rank) for rank in group} for group in groups]
    return all(len(each) == 1 and all(map(each.isdisjoint, held)) for each in afters)


def _are_equal(updates: Mapping[int, Update]) -> bool:
    return len({update.before.swept for update in updates.values()}) == 1
