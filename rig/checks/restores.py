"""Checks that restored weights have their optimizer state, and that each rank has restored its own part."""

from collections import defaultdict
from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, RawFinding
from rig.checks.updates import PairedStep, Update
from rig.report.wording import listed, numbered
from rig.store.events import Checkpoint, Event, Held, Restored, Slicing, Updating
from rig.store.names import is_optimizer_state, unwrapped, without_prefix

_CODE = "step.lost-on-resume"


class RestoreCheck(JournalCheck):
    """Fine-tuning loads weights alone. A resume also loads optimizer state, or loads weights that this run trained."""

    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._weights: dict[tuple[int, str], Restored] = {}  # by rank and name: loaded, and not updated since
        self._anywhere: dict[str, Restored] = {}  # on any rank, and not updated since by the owner of their state
        self._with_state: set[int] = set()
        self._trained: set[tuple[int, str]] = set()
        self._placeholders: dict[int, set[str]] = {}  # by rank, for its next update
        self._unread: set[int] = set()  # the ranks whose last load left optimizer state in the checkpoint

    def see(self, step: PairedStep) -> Outputs:
        for rank, event in step.of(Event):
            if isinstance(event, Restored) and event.what == "weights":
                self._weights.update({(rank, name): event for name in event.names})
                self._anywhere.update(dict.fromkeys(event.names, event))
            elif isinstance(event, Restored) and event.names:
                self._with_state.add(rank)
            elif isinstance(event, Checkpoint) and event.how == "loaded" and event.optimizer:
                self._note_load(rank, event)
            elif isinstance(event, Held):
                self._placeholders[rank] = set(event.placeholders)
            elif isinstance(event, Updating):
                for name in (each.name for each in event.parameters):
                    update = next(each for each in step.updates[name][rank] if each.event is event)
                    yield from self._check_update(rank, update, step)
                self._placeholders.pop(rank, None)
        yield from self._compare_parts(step)
        yield from self._compare_slicing(step)

    def _note_load(self, rank: int, event: Checkpoint) -> None:
        self._unread.discard(rank)
        if any(map(is_optimizer_state, event.unread)):
            self._unread.add(rank)
        if rank in self._unread or any(map(is_optimizer_state, event.absent)):
            self._with_state.add(rank)

    def _check_update(self, rank: int, update: Update, step: PairedStep) -> Outputs:
        name, after = update.before.name, update.after
        key = rank, without_prefix(name)
        restored, resumed = self._weights.pop((rank, name), None), rank in self._with_state or key in self._trained
        self._trained.add(key)
        if after is not None and after.owner == rank:  # DDP may have copied the weights from the rank that loaded them
            restored, resumed = self._anywhere.pop(name, restored), resumed or bool(self._with_state)
        elif after is None or after.owner is None:
            self._anywhere.pop(name, None)
        fresh = update.before.fresh or name in self._placeholders.get(rank, ())
        if restored and resumed and fresh and after and after.state and not self._is_unused(rank, update, step):
            message = (
                f"{name} was restored from a checkpoint, but {update.event.optimizer}'s state for it "
                f"({', '.join(after.state)}) starts empty."
            )
            raw = RawFinding(_CODE, message, name, severity="warning", where=restored.where or update.event.where)
            if rank in self._unread:
                message += "\nThe checkpoint has optimizer state, but dcp.load reads only the keys that it is given."
                raw = replace(raw, message=message, case="With dcp.load")
            yield self.at(rank, update.event, raw)

    def _is_unused(self, rank: int, update: Update, step: PairedStep) -> bool:
        """A fused shard whose rows no batch has used has only zeros to restore, unlike the others that were loaded."""
        full = [other for other, made in step.updates[update.before.name].items() if not made[0].before.fresh]
        loaded_alike = rank in self._with_state or self._with_state.isdisjoint(full)
        return update.before.fused is not None and bool(full) and loaded_alike

    def _compare_parts(self, step: PairedStep) -> Outputs:
        alike: dict[tuple[str, str], dict[int, Restored]] = defaultdict(dict)
        for rank, event in step.of(Restored):
            if event.fingerprint and event.names:
                alike[event.what, event.fingerprint][rank] = event
                yield Count()
        for (what, _), events in alike.items():
            (first, event), *rest = events.items()
            if others := [rank for rank, each in rest if self._hold_different_parts(first, event, rank, each)]:
                kind = "weights" if what == "weights" else "optimizer state"
                message = (
                    f"{numbered('Rank', others)} loaded the same {kind} "
                    f"as rank {first}, for another part of the model: {listed(events[others[0]].names)}."
                )
                raw = RawFinding(
                    _CODE, message, events[others[0]].names[0], others, where=event.where, severity="error"
                )
                yield self.at(others[0], event, replace(raw, case="If ranks load the same part"))

    def _compare_slicing(self, step: PairedStep) -> Outputs:
        """Ranks may draw different weights before sharding. Loaded ones must be on all, or be loaded again after it."""
        loads = ((rank, each) for rank, each in step.of(Restored) if each.what == "weights")
        loaded = {rank: each for rank, each in loads if self.ranks[rank].shardings.keys() & each.names}
        groups: dict[tuple[int, ...], dict[int, list[Slicing]]] = defaultdict(lambda: defaultdict(list))
        for rank, event in step.of(Slicing) if loaded else ():
            groups[event.ranks][rank].append(event)
        for by_rank in groups.values():
            first, others = min(loaded.keys() & by_rank.keys(), default=None), sorted(by_rank.keys() - loaded.keys())
            if first is None:
                continue
            for index, ours in enumerate(by_rank[first]):
                theirs = {each.fingerprint for rank in others for each in by_rank[rank][index : index + 1]}
                if loaded[first].time <= ours.time and theirs - {ours.fingerprint}:
                    message = (
                        f"Rank {first} loaded weights, and {numbered('rank', others)} did not. FSDP then kept each "
                        "rank's part of its own weights, so only a part of the model has the loaded ones."
                    )
                    raw = RawFinding("step.weights-differ", message, loaded[first].names[0], others, case="With shards")
                    yield self.at(first, ours, replace(raw, where=ours.where, severity="warning"))
                    break

    def _hold_different_parts(self, rank: int, event: Restored, other: int, theirs: Restored) -> bool:
        """Stages of a pipeline may rightly load the same weights, for a tied table."""
        ours, its = self.ranks[rank], self.ranks[other]
        disjoint = {*map(unwrapped, event.names)}.isdisjoint(map(unwrapped, theirs.names))
        if event.what == "state" and (disjoint or ours.stages != its.stages):
            return True
        sharded = {*event.names} & {*theirs.names} & ours.shardings.keys() & its.shardings.keys()
        return any(ours.shardings[name].boxes[name] != its.shardings[name].boxes[name] for name in sharded)
