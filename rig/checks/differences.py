"""The ways in which the ranks' updates of one parameter can differ. Causes come before their effects."""

from collections.abc import Callable, Hashable, Iterator, Mapping

from rig.checks.findings import RawFinding
from rig.checks.ranks import RankState, split_by_majority
from rig.checks.updates import Update
from rig.report.wording import numbered
from rig.store.events import FinalParameter


def between_updates(name: str, updates: Mapping[int, Update], state: RankState) -> Iterator[RawFinding]:
    def compare(read: Callable[[Update], Hashable]) -> tuple[list[int], str]:
        return _sides({rank: read(update) for rank, update in updates.items()})

    ranks, sides = compare(lambda update: update.before.swept)
    if ranks and len({update.before.period for update in updates.values()}) == 1:  # they read the same rows
        message = f"{name} differed {sides} before the optimizer step, which did not cause it."
        yield _weights(name, ranks, message, state)
    ranks, sides = compare(lambda update: (each := update.before.gradient) and (each.partial or each.fingerprint))
    if ranks and not _agree_afterwards(updates, may_be_idle=True):  # such an optimizer may reduce the gradients itself
        yield _gradients(name, ranks, sides, updates, state)
    elif not ranks:
        ranks, sides = compare(lambda update: update.before.touched)
        if ranks:
            yield _weights(name, ranks, f"The rows of {name} in use differed {sides} before the optimizer step.", state)
    yield from _settings(name, updates)
    afters = {rank: update.after for rank, update in updates.items() if update.after is not None}
    if len(afters) > 1:
        held = {rank: after.state for rank, after in afters.items() if after.owner in (None, rank)}
        if held and not has_own_state(updates):
            yield from _states(name, held, state)
        others, sides = _sides({rank: after.weights for rank, after in afters.items()})
        if others:
            yield RawFinding("step.weights-differ", f"{name} differs {sides} after the optimizer step.", name, others)


def has_own_state(updates: Mapping[int, Update]) -> bool:
    """Whether the optimizer divides its work among the ranks: their states differ, and their new weights do not."""
    states = [update.after.state for update in updates.values() if update.after is not None]
    return _agree_afterwards(updates) and any(each != states[0] for each in states)


def _agree_afterwards(updates: Mapping[int, Update], may_be_idle: bool = False) -> bool:
    """Whether an optimizer that is not torch's has changed the weights, and alike on all ranks.

    `may_be_idle`: in light mode, its changes may all lie outside the share.
    """
    afters = [each.after.weights for each in updates.values() if each.after is not None and each.event.custom]
    changed = any(each.before.swept not in afters for each in updates.values())
    changed |= may_be_idle and any(each.before.share is not None for each in updates.values())
    return changed and len(afters) == len(updates) and len(set(afters)) == 1


def between_shards(name: str, updates: Mapping[int, Update], state: RankState) -> Iterator[RawFinding]:
    """Shards have different values, but the same settings, step count and kinds of state."""
    yield from _settings(name, updates)
    afters = {rank: update.after.state for rank, update in updates.items() if update.after is not None}
    if len(afters) > 1:
        kinds = {r: {k: v if k == "step" else "#" for k, v in each.items()} for r, each in afters.items()}
        yield from _states(name, kinds, state)


def between_finals(
    name: str, finals: Mapping[int, FinalParameter], state: RankState, when: str
) -> Iterator[RawFinding]:
    others, sides = _sides({rank: final.weights for rank, final in finals.items()})
    if others:
        yield _weights(name, others, f"{when}, {name} differs {sides}.", state)
    yield from _states(name, {rank: final.state for rank, final in finals.items()}, state)


def after_last_update(name: str, finals: Mapping[int, FinalParameter]) -> Iterator[RawFinding]:
    """With a gradient that no visible step applied, the write was an update. Any other may follow the training."""
    others, sides = _sides({rank: final.weights or final.rewritten for rank, final in finals.items()})
    if others:
        message = f"At the end, {name} differs {sides}. It was written to outside the optimizer steps that were seen."
        updated = all(final.rewritten and final.gradient_pending for final in finals.values())
        yield RawFinding("step.weights-differ", message, name, others, severity=None if updated else "warning")


def _sides(values: Mapping[int, Hashable]) -> tuple[list[int], str]:
    """The ranks that differ from the majority, and a phrase that names both sides."""
    agreeing, others = split_by_majority(values)
    return others, f"on {numbered('rank', others)} against {numbered('rank', agreeing)}" if others else ""


def _settings(name: str, updates: Mapping[int, Update]) -> Iterator[RawFinding]:
    if difference := _named_difference({rank: update.settings for rank, update in updates.items()}):
        ranks, words = difference
        message = f"{updates[ranks[0]].event.optimizer}'s settings for {name} differ: {words}."
        yield RawFinding("step.hyperparameters-differ", message, name, ranks)


def _weights(name: str, ranks: list[int], message: str, state: RankState) -> RawFinding:
    tensor = state.tensors.get(name)
    if name in state.shardings:
        return RawFinding("step.weights-differ", message, name, ranks, case="With shards")
    if tensor is None or not tensor.max_norm:
        return RawFinding("step.weights-differ", message, name, ranks)
    message += "\nmax_norm rescales, during forward, only the rows that this rank looked up."
    return RawFinding("step.weights-differ", message, name, ranks, where=tensor.where, case="With max_norm")


def _gradients(name: str, ranks: list[int], sides: str, updates: Mapping[int, Update], state: RankState) -> RawFinding:
    message, case = f"The gradient of {name} differs {sides}.", None
    reductions = {rank: update.event.reductions for rank, update in updates.items()}
    if name in state.shardings:
        case = "With shards"
    elif name in state.frozen:
        message += " It was frozen, or not yet there, when DDP was built, so DDP does not reduce it."
        case = "If it came after DDP"
    elif name in state.groups and 0 < min(reductions.values()) < max(reductions.values()):
        behind = [rank for rank, made in reductions.items() if made > min(reductions.values())]
        message = f"{numbered('Rank', behind)} skipped an update of {name}, and went on to another backward pass."
        return RawFinding("step.skipped", message, name, behind)
    elif name in state.groups and not any(update.event.reductions for update in updates.values()):
        message += " No forward pass of this step went through DDP with reduction on."
        case = "If DDP did not reduce"
    elif name in state.groups and all(name in update.unreduced for update in updates.values()):
        message += " DDP was set to reduce it, and backward returned with each rank's own gradient."
        case = "If the model was converted"
    return RawFinding("step.gradients-differ", message, name, ranks, case=case)


def _states(name: str, states: Mapping[int, dict[str, str]], state: RankState) -> Iterator[RawFinding]:
    if difference := _named_difference(states):
        ranks, words = difference
        message = f"The optimizer's state for {name} differs: {words}."
        yield RawFinding("step.state-differs", message, name, ranks, case="After Join" if state.joined else None)


def _named_difference(by_rank: Mapping[int, dict[str, str]]) -> tuple[list[int], str] | None:
    """The ranks that differ from the rest, and the first keys in which they do. `#` marks a fingerprint."""
    first, *rest = by_rank.values()
    if all(values == first for values in rest):
        return None
    agreeing, others = split_by_majority({rank: frozenset(values.items()) for rank, values in by_rank.items()})
    usual, odd, words = by_rank[agreeing[0]], by_rank[others[0]], []
    for key in usual | odd:
        here, there = odd.get(key, "missing"), usual.get(key, "missing")
        if here != there:
            here, there = ("a tensor" if value.startswith("#") else value for value in (here, there))
            there = "another" if here == there else there
            words.append(f"{key} is {here} on rank {others[0]} and {there} on {numbered('rank', agreeing)}")
    return others, "; ".join(words[:3])
