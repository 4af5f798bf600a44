"""Notices a model that goes on training in eval mode, which an evaluation has left it in."""

from collections.abc import Iterator

from rig.checks.finding_log import RawFinding
from rig.store.events import Fed, Updating, Wrapping
from rig.store.reader import Step


class Modes:
    """A model that is in eval mode from the start is so on purpose, and one without dropout or the like is unharmed."""

    def __init__(self) -> None:
        self._sensitive: set[str] = set()  # parameters that some rank has trained with random numbers or statistics

    def see(self, step: Step) -> Iterator[tuple[RawFinding, int, Updating]]:
        # A new model may have the names of an earlier one.
        self._sensitive.difference_update(name for _, each in step.of(Wrapping) for name in each.carried)
        self._sensitive.difference_update(p.name for _, each in step.of(Updating) for p in each.parameters if p.start)
        evaluating: list[tuple[int, Updating]] = []
        for rank, events in step.events.items():
            fed = [event for event in events if isinstance(event, Fed)]
            sensitive = any(each.random or each.batch_statistics for each in fed)
            for updating in (event for event in events if isinstance(event, Updating) and fed):
                if not sensitive and all(each.eval_mode for each in fed):
                    evaluating.append((rank, updating))
                elif sensitive and not any(each.eval_mode for each in fed):
                    self._sensitive.update(each.name for each in updating.parameters)
        for rank, updating in evaluating:
            if any(each.name in self._sensitive for each in updating.parameters):
                message = "The model trains in eval mode, without its usual dropout or batch statistics."
                yield RawFinding("step.eval-mode", message, where=updating.where), rank, updating
