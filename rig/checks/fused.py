"""Checks the tables that a kernel updates during backward, and the script's settings that TorchRec ignores."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.ranks import RankState
from rig.checks.updates import PairedStep, Update
from rig.report.wording import numbered
from rig.store.events import Event, Fused, Overflowed, Redrawn, Updating
from rig.store.names import without_prefix

_IGNORED = "step.setting-ignored"
_DEFAULT_RATE = 0.01
_SGD, _ROW_WISE = "fused SGD", "fused row-wise Adagrad"
_UNUSED = {_SGD: ("momentum", "weight_decay"), "fused Adagrad": ("weight_decay",), _ROW_WISE: ("weight_decay",)}


class FusedCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._trained: dict[tuple[int, str], str] = {}  # by rank and name: the weights that the last update left

    def see(self, step: PairedStep) -> Outputs:
        first: dict[tuple[str, str | None], RawFinding] = {}
        for raw in self._findings(step):  # one mistake shows in every table
            cause = first.setdefault((raw.code, raw.case), raw)
            yield raw if raw.key == cause.key else replace(raw, cause=cause)

    def _findings(self, step: PairedStep) -> Iterator[RawFinding]:
        for rank, redrawn in step.of(Redrawn):
            message = f"Sharding drew new weights for {redrawn.name}, in place of those that the script had set."
            raw = RawFinding(_IGNORED, message, redrawn.name, where=redrawn.where, case="For initial weights")
            yield self.at(rank, redrawn, replace(raw, severity="error", subject=f"the weights of {redrawn.name}"))
        for rank, update in step.each_update():
            for raw in (*_check_update(update, self.ranks[rank]), *self._check_state(rank, update)):
                yield self.at(rank, update.event, replace(raw, where=update.event.where))
        for rank, events in step.events.items():
            yield from (self.at(rank, event, raw) for event, raw in _repeated_updates(events))

    def _check_state(self, rank: int, update: Update) -> Iterator[RawFinding]:
        """Weights can be copied into a new model without `load_state_dict`. Only a small table is read whole."""
        before, after = update.before, update.after
        if before.fused is None or after is None or not after.state or before.period > 1:
            return
        key = rank, without_prefix(before.name)
        if before.fresh and self._trained.pop(key, None) == before.swept:
            message = f"{before.name} has its trained weights, but {update.event.optimizer}'s state for it is empty."
            yield RawFinding("step.lost-on-resume", message, before.name, severity="warning")
        has_moved = after.weights != before.swept and before.gradient and before.gradient.peak  # and left some state
        if has_moved or key in self._trained:
            self._trained[key] = after.weights


def _repeated_updates(events: list[Event]) -> Iterator[tuple[Updating, RawFinding]]:
    """With SGD, the updates of one pass add up to one. Those of several do not, as each pass sees the last one's."""
    passes: Counter[str] = Counter()
    for event in events:
        if isinstance(event, Overflowed):
            passes.clear()
        for each in event.parameters if isinstance(event, Updating) else ():
            assert isinstance(event, Updating)
            if each.fused is None:
                passes.clear()
                break
            passes[each.name] += 1
            if passes[each.name] > 1:
                message = f"{each.name} was updated in several backward passes before one step of the other parameters."
            elif each.fused.lookups > 1 and event.optimizer != _SGD:
                message = (
                    f"{each.name} was looked up {each.fused.lookups} times, and {event.optimizer} stepped for each."
                )
            else:
                continue
            if event.groups[each.group].get("lr") != "0":
                yield event, RawFinding("step.updated-twice", message, each.name, where=event.where, case="If fused")


def _check_update(update: Update, state: RankState) -> Iterator[RawFinding]:
    before, after, optimizer = update.before, update.after, update.event.optimizer
    name, tensor, sharding = before.name, state.tensors.get(before.name), state.shardings.get(before.name)
    if tensor is None or sharding is None or sharding.by != "TorchRec" or after is None:
        return
    if not tensor.trainable and before.gradient and before.gradient.peak != 0 and update.settings.get("lr") != "0":
        yield RawFinding("step.frozen-updated", f"{name} was frozen before sharding, and {optimizer} updates it.", name)
    if before.fused is None:
        return
    if after.wrong:
        message = f"{optimizer} did not move {numbered('row', after.wrong)} of {name} as its gradient implies."
        yield RawFinding("step.wrong-update", message, name)
    if tensor.trainable:
        yield from _ignored_settings(update, before.fused)
    if after.state.get("step") == "1" and not before.fresh:
        message = f"{optimizer} has its state for {name} back, but not its step count: call set_optimizer_step()."
        yield RawFinding("step.lost-on-resume", message, name, severity="warning")
    if optimizer == _ROW_WISE and sharding.boxes[name][1:] != (((0, tensor.shape[-1]),),):
        message = (
            f"Each column shard of {name} has its own row-wise Adagrad state, so it trains unlike the whole table."
        )
        yield RawFinding("step.state-split", message, name)


def _ignored_settings(update: Update, fused: Fused) -> Iterator[RawFinding]:
    name, optimizer, given, rate = update.before.name, update.event.optimizer, fused.given, float(update.settings["lr"])
    changed = _changed_rates(fused)
    # The tables of one kernel share its rate.
    others = [new for each in update.event.parameters if each.fused for new in _changed_rates(each.fused)]
    first = float(given.get("learning_rate", _DEFAULT_RATE))
    if changed and not any(_equal(each, rate) for each in changed):
        message = f"The optimizer of {name} has the learning rate {changed[0]:.4g}, and its kernel used {rate:.4g}."
        yield RawFinding(_IGNORED, message, name, case="For a learning rate", subject=f"the rate of {name}")
    elif not changed and not _equal(first, rate) and any(_equal(each, rate) for each in others):
        message = f"{name} has the learning rate {first:.4g}, and trains at {rate:.4g}, that of a table in its kernel."
        yield RawFinding(_IGNORED, message, name, case="For a learning rate", subject=f"the rate of {name}")
    elif not given.keys() & {"optimizer", "learning_rate"} and not changed and _equal(rate, _DEFAULT_RATE):
        message = (
            f"{name} was given no fused optimizer, so it trains with SGD at {rate:g}, whichever optimizer holds it."
        )
        yield RawFinding(_IGNORED, message, name, case="Without a fused optimizer")
    decays = optimizer == _ROW_WISE and given.get("weight_decay_mode", "NONE") != "NONE"
    for key in (key for key in _UNUSED.get(optimizer, ()) if given.get(key, "0") != "0" and not decays):
        message = f"{name} was given {key}={given[key]}, which {optimizer} ignores."
        yield RawFinding(_IGNORED, message, name, severity="error", subject=f"the {key} of {name}")


def _changed_rates(fused: Fused) -> list[float]:
    """A group that still has the first rate says nothing: the script may set the kernel's rate directly."""
    return [each for each in fused.rates if not _equal(each, float(fused.given.get("learning_rate", _DEFAULT_RATE)))]


def _equal(one: float, other: float) -> bool:
    """A kernel keeps its rate in float32."""
    return math.isclose(one, other, rel_tol=1e-6)
