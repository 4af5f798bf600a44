"""Explains exceptions. An explanation needs both torch's complaint and a tensor or an event that bears it out."""

from rig.checks.crashes import gradients, operands, wrappers
from rig.checks.crashes.context import CrashContext
from rig.checks.findings import RawFinding

_EXPLAINERS = (*wrappers.EXPLAINERS, *gradients.EXPLAINERS, *operands.EXPLAINERS)


def explain(context: CrashContext) -> list[RawFinding]:
    """The faults behind an exception, from the first explainer that knows any."""
    return next((raw_findings for explainer in _EXPLAINERS if (raw_findings := list(explainer(context)))), [])
