"""Joins the traces of ranks that hold shards, so that each has the sketches of whole tensors."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

import numpy as np
from msgspec.structs import replace

from rig.store.traces import Array, MicroBatch, Output, StepTrace, Trace

Run = Sequence[Trace]
_Sketch = TypeVar("_Sketch", Array, Array | None)


def is_sharded(run: Run) -> bool:
    return any(each.sharded for each in run)


def is_by_hand(run: Run) -> bool:
    return any(each.places for each in run)


def data_ranks(run: Run) -> list[Trace]:
    """One rank of each group that shares its samples, as a tensor-parallel group does."""
    return [each for each in run if each.follows is None]


def unjoinable(run: Run) -> str | None:
    """Why the ranks' tensors do not make a whole model."""
    if reason := next((reason for each in run for reason in each.unreadable), None):
        return reason
    for name in dict.fromkeys(name for each in run for name in each.boxes):
        holders = [each for each in run if name in each.boxes]
        if len({each.shapes[name] for each in holders}) == 1:  # or else the ranks use one name for different tensors
            size, held = math.prod(holders[0].shapes[name]), sum(dict(each.boxes[name] for each in holders).values())
            if held != size:
                return f"the ranks' shards of {name} have {held} values in all, and it has {size}"
    return None


def with_followers(recorded: Run) -> list[Trace]:
    """Marks the ranks of a recording whose samples are those of an earlier rank."""
    marked: list[Trace] = []
    for trace in recorded:
        first = next((each.rank for each in data_ranks(marked) if _shares_samples(trace, each)), None)
        marked.append(replace(trace, follows=first))
    return marked


def joined(run: Run) -> list[Trace]:
    """Replicas that differ still do so afterwards: for its own box, each rank keeps its own sketch."""
    count = min(len(each.steps) for each in run)
    run = [
        replace(each, steps=each.steps[:count], last_weights=each.steps[count].weights) if each.steps[count:] else each
        for each in run
    ]
    steps = [_joined_step(run, number) for number in range(count)]
    last_weights = _added(run, [each.last_weights for each in run])
    shared = {
        "sharded": {name: by for each in run for name, by in each.sharded.items()},
        "epsilons": {name: epsilon for each in run for name, epsilon in each.epsilons.items()},
        "fused": list(dict.fromkeys(name for each in run for name in each.fused)),
        "doubts": {name: doubt for each in run for name, doubt in each.doubts.items()},
    }
    return [
        replace(trace, steps=[each[rank] for each in steps], last_weights=last_weights[rank], boxes={}, **shared)
        for rank, trace in enumerate(run)
    ]


def is_later_stage(trace: Trace, first: Trace) -> bool:
    """Whether its model gets activations, as in a pipeline, while that of `first` does not."""
    receives, also = (
        any(batch.received for step in each.steps for batch in step.micro_batches) for each in (trace, first)
    )
    return receives and not also


def _shares_samples(trace: Trace, first: Trace) -> bool:
    if trace.draws != first.draws:
        return False
    if trace.first_batches:
        return trace.first_batches == first.first_batches
    if is_later_stage(trace, first):
        return True
    ours, theirs = (
        [value for step in each.steps for batch in step.micro_batches for value in batch.inputs.values()]
        for each in (trace, first)
    )
    return len(ours) == len(theirs) > 0 and all(map(np.array_equal, ours, theirs))


def _joined_step(run: Run, number: int) -> list[StepTrace]:
    steps = [each.steps[number] for each in run]
    weights, untrained = _added(run, [s.weights for s in steps]), _added(run, [s.untrained for s in steps])
    unclipped, gradients = _added(run, [s.unclipped for s in steps]), _added(run, [s.gradients for s in steps])
    sharded = {name for each in run for name in each.boxes}
    settings = {name: own for step in reversed(steps) for name, own in step.settings.items() if name in sharded}
    return [
        replace(
            step,
            weights=weights[rank],
            untrained=untrained[rank],
            unclipped=unclipped[rank],
            gradients=gradients[rank],
            settings=step.settings | {name: own for name, own in settings.items() if name not in step.settings},
            micro_batches=_whole_batches(run, rank, number),
        )
        for rank, step in enumerate(steps)
    ]


def _added(run: Run, sketches: Sequence[Mapping[str, _Sketch]]) -> list[dict[str, _Sketch]]:
    result = [dict(each) for each in sketches]
    for name in dict.fromkeys(name for each in sketches for name in each):
        own = {
            rank: (trace.boxes[name][0], sketches[rank].get(name))
            for rank, trace in enumerate(run)
            if name in trace.boxes
        }
        first = dict(reversed(own.values()))
        for rank, target in enumerate(result) if own else ():
            by_box = first | dict([own[rank]] if rank in own else [])
            if parts := [each for each in by_box.values() if each is not None]:
                target[name] = np.append(np.sum(parts, 0)[:-1], math.hypot(*(each[-1] for each in parts)))
            elif any(name in each and each[name] is None for each in sketches):
                target[name] = cast(_Sketch, None)
    return result


def _whole_batches(run: Run, rank: int, number: int) -> list[MicroBatch]:
    """Without the outputs that are only a part of a sample's, or that belong to other ranks' samples."""
    batches = run[rank].steps[number].micro_batches
    group = [each.steps[number].micro_batches for each in run if each.follows == rank]
    by_dtensor = any("DTensor" in each.sharded.values() for each in run)
    only_model = is_by_hand(run) or (by_dtensor and not group)
    result = []
    for index, batch in enumerate(batches):
        others = [each[index] if index < len(each) else MicroBatch() for each in group]
        parts = {
            part: {
                key: value
                for key, value in getattr(batch, part).items()
                if not (only_model and key[0]) and all(_has(getattr(each, part), key, value) for each in others)
            }
            for part in ("outputs", "gradients", "frozen")
        }
        result.append(replace(batch, loss=sum(each.loss for each in (batch, *others)) / (1 + len(others)), **parts))
    return result


def _has(outputs: Mapping[Output, Array], key: Output, value: Array) -> bool:
    other = outputs.get(key)
    return (
        other is not None
        and other.shape == value.shape
        and not np.linalg.norm(other - value) > 1e-6 * np.linalg.norm(value)
    )
