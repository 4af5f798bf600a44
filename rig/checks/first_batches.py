"""Keeps what the ranks were fed in a job's first steps, for the checks that look for a pattern in it."""

from rig.store.events import Fed
from rig.store.steps import Step

_STEPS = 64


class FirstBatches:
    def __init__(self) -> None:
        self.of_rank_0: list[list[Fed]] = []
        """By step."""
        self.of_all: list[dict[int, tuple[str, ...]]] = []
        """The inputs by step and rank, of the steps in which each of several ranks was fed."""

    def see(self, step: Step, ranks: int) -> None:
        if self.is_complete(ranks):
            return
        fed = fed_by_rank(step)
        if 0 in fed and len(self.of_rank_0) < _STEPS:
            self.of_rank_0.append(fed[0])
        if len(fed) == ranks > 1 and len(self.of_all) < _STEPS:
            self.of_all.append({rank: inputs_in(own) for rank, own in fed.items()})

    def is_complete(self, ranks: int) -> bool:
        return len(self.of_rank_0) == _STEPS and (ranks == 1 or len(self.of_all) == _STEPS)


def fed_by_rank(step: Step) -> dict[int, list[Fed]]:
    fed: dict[int, list[Fed]] = {}
    for rank, event in step.of(Fed):
        fed.setdefault(rank, []).append(event)
    return fed


def inputs_in(fed: list[Fed]) -> tuple[str, ...]:
    return tuple(each.inputs for each in fed)
