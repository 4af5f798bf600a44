"""Notices an optimizer that starts afresh on weights that a checkpoint has restored."""

from collections.abc import Iterator

from rig.checks.finding_log import RawFinding
from rig.checks.updates import Update
from rig.store.events import Restored, Updating
from rig.store.reader import Step


class Restores:
    """Loading weights alone is how fine-tuning begins. It is a resume if any optimizer's state was loaded with them,
    or if this run has trained those weights before."""

    def __init__(self) -> None:
        self._weights: dict[tuple[int, str], Restored] = {}  # by rank and name: loaded, and not updated since
        self._with_state: set[int] = set()
        self._trained: set[tuple[int, str]] = set()
        self._resumed: dict[tuple[int, int, str], Restored] = {}  # by rank, id of the update's event, and name

    def see(self, step: Step) -> None:
        self._resumed.clear()
        for rank, events in step.events.items():
            for event in events:
                if isinstance(event, Restored) and event.what == "weights":
                    self._weights.update({(rank, name): event for name in event.names})
                elif isinstance(event, Restored) and event.names:
                    self._with_state.add(rank)
                elif isinstance(event, Updating):
                    self._note_update(rank, event)

    def lost(self, rank: int, update: Update) -> Iterator[RawFinding]:
        name = update.before.name
        restored = self._resumed.get((rank, id(update.event), name))
        if restored and update.before.fresh and update.after and update.after.state:
            message = (
                f"{name} was restored from a checkpoint, but {update.event.optimizer}'s state for it "
                f"({', '.join(update.after.state)}) starts from nothing."
            )
            yield RawFinding("step.lost-on-resume", message, name, where=restored.where, severity="warning")

    def _note_update(self, rank: int, event: Updating) -> None:
        for parameter in event.parameters:
            # A second model's names have a prefix, and it may be the first one built again.
            key = (rank, parameter.name.partition(".")[2] if "#" in parameter.name else parameter.name)
            restored = self._weights.pop((rank, parameter.name), None)
            if restored and (rank in self._with_state or key in self._trained):
                self._resumed[rank, id(event), parameter.name] = restored
            self._trained.add(key)
