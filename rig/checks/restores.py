"""Checks that an optimizer does not start with empty state on weights that were restored from a checkpoint."""

from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep, Update
from rig.store.events import Event, Restored, Updating


class RestoreCheck(JournalCheck):
    """Fine-tuning loads weights alone. A resume also loads optimizer state, or loads weights that this run trained."""

    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._weights: dict[tuple[int, str], Restored] = {}  # by rank and name: loaded, and not updated since
        self._with_state: set[int] = set()
        self._trained: set[tuple[int, str]] = set()

    def see(self, step: PairedStep) -> Outputs:
        for rank, event in step.of(Event):
            if isinstance(event, Restored) and event.what == "weights":
                self._weights.update({(rank, name): event for name in event.names})
            elif isinstance(event, Restored) and event.names:
                self._with_state.add(rank)
            elif isinstance(event, Updating):
                for name in (each.name for each in event.parameters):
                    # A second model's names have a prefix, and it may be the first model built again.
                    key = (rank, name.partition(".")[2] if "#" in name else name)
                    restored = self._weights.pop((rank, name), None)
                    if restored and (rank in self._with_state or key in self._trained):
                        update = next(each for each in step.updates[name][rank] if each.event is event)
                        if not self._was_never_used(rank, update, step):
                            yield from self._check_state(rank, update, restored)
                    self._trained.add(key)

    def _was_never_used(self, rank: int, update: Update, step: PairedStep) -> bool:
        """A fused shard whose rows no batch has used has only zeros to restore, unlike the others that were loaded."""
        full = [other for other, made in step.updates[update.before.name].items() if not made[0].before.fresh]
        loaded_alike = rank in self._with_state or self._with_state.isdisjoint(full)
        return update.before.fused is not None and bool(full) and loaded_alike

    def _check_state(self, rank: int, update: Update, restored: Restored) -> Outputs:
        if update.before.fresh and update.after and update.after.state:
            message = (
                f"{update.before.name} was restored from a checkpoint, but {update.event.optimizer}'s state for it "
                f"({', '.join(update.after.state)}) starts empty."
            )
            raw = RawFinding("step.lost-on-resume", message, update.before.name, severity="warning")
            yield self.at(rank, update.event, replace(raw, where=restored.where or update.event.where))
