"""Pairs the two halves of each update, parameter by parameter."""

from collections import defaultdict
from dataclasses import dataclass

from rig.store.events import AfterUpdate, BeforeUpdate, Updated, Updating
from rig.store.reader import Step


@dataclass
class Update:
    """One rank's update of one parameter."""

    event: Updating
    before: BeforeUpdate
    after: AfterUpdate | None = None  # None: the optimizer did not return
    hooked: bool = False

    @property
    def settings(self) -> dict[str, str]:
        groups, index = self.event.groups, self.before.group
        return {"optimizer": self.event.optimizer, **(groups[index] if 0 <= index < len(groups) else {})}


def updates_of(step: Step) -> dict[str, dict[int, list[Update]]]:
    """By parameter, then by rank, in the order in which they were made."""
    by_name: dict[str, dict[int, list[Update]]] = defaultdict(lambda: defaultdict(list))
    for rank, events in step.events.items():
        open_updates: dict[str, Update] = {}
        for event in events:
            if isinstance(event, Updating):
                for before in event.parameters:
                    open_updates[before.name] = update = Update(event, before)
                    by_name[before.name][rank].append(update)
            elif isinstance(event, Updated):
                for after in event.parameters:
                    if (opened := open_updates.pop(after.name, None)) is not None:
                        opened.after, opened.hooked = after, event.hooked
    return by_name
