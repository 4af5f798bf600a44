"""Explains exceptions. An explanation needs both torch's complaint and a tensor or an event that bears it out."""

from rig.checks.crashes import gradients, operands, wrappers
from rig.checks.crashes.scene import Scene
from rig.checks.ledger import Draft

_EXPLAINERS = (*wrappers.EXPLAINERS, *gradients.EXPLAINERS, *operands.EXPLAINERS)


def explain(scene: Scene) -> list[Draft]:
    """The faults behind an exception, from the first explainer that knows any."""
    return next((drafts for explainer in _EXPLAINERS if (drafts := list(explainer(scene)))), [])
