"""Builds the public view of a step from its events."""

import contextlib
import math
from collections.abc import Mapping
from types import MappingProxyType

from rig.checks.own.interface import GradientView, StepView, TensorView, UpdateView
from rig.checks.ranks import RankState
from rig.checks.summary import losses_of
from rig.checks.updates import PairedStep, Update
from rig.store.events import Event, Reduced, Reduction, Updating


def view_of(step: PairedStep, ranks: Mapping[int, RankState]) -> StepView:
    """It shares no mutable object with the events."""
    updates, reductions = [], dict[tuple[int, str], Reduction]()
    for rank, event in step.of(Event):
        if isinstance(event, Reduced):
            reductions |= {(rank, each.name): each for each in event.gradients}
        elif isinstance(event, Updating):
            for name in (each.name for each in event.parameters):
                update = next(each for each in step.updates[name][rank] if each.event is event)
                updates.append(_update(rank, update, reductions.get((rank, name))))
    return StepView(
        number=step.number,
        world_size=len(ranks),
        losses=MappingProxyType({rank: _number(loss) for rank, loss in losses_of(step).items()}),
        tensors=MappingProxyType({rank: _tensors(state) for rank, state in ranks.items()}),
        updates=tuple(updates),
    )


def _tensors(state: RankState) -> Mapping[str, TensorView]:
    views = {
        name: TensorView(
            name=name,
            role=each.role,
            shape=each.shape,
            dtype=each.dtype,
            device=each.device,
            layout=each.layout,
            trainable=each.trainable,
            replicas=state.groups.get(name, ()),
        )
        for name, each in state.tensors.items()
    }
    return MappingProxyType(views)


def _update(rank: int, update: Update, reduction: Reduction | None) -> UpdateView:
    settings, lr, gradient = update.settings, None, None
    with contextlib.suppress(KeyError, ValueError):  # an optimizer may have no learning rate, or one that is no number
        lr = float(settings["lr"])
    if recorded := update.before.gradient:
        gradient = GradientView(
            layout=recorded.layout,
            max_abs=_number(recorded.peak),
            fingerprint=recorded.fingerprint,
            local_norm=_number(reduction.local[-1]) if reduction and reduction.local else None,
            reduced_norm=_number(reduction.reduced[-1]) if reduction and reduction.reduced else None,
        )
    return UpdateView(
        rank=rank,
        name=update.before.name,
        optimizer=settings.pop("optimizer"),
        lr=lr,
        settings=MappingProxyType(settings),
        gradient=gradient,
        weights_fingerprint=update.after.weights if update.after else None,
        where=update.event.where,
        share=update.before.share,
    )


def _number(value: float | None) -> float:
    return math.nan if value is None else value
