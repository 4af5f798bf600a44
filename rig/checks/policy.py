"""Applies `silence`, `promote` and `strict` to warnings."""

from collections.abc import Iterable

from rig.checks.findings import RawFinding
from rig.patterns import matches, matches_any
from rig.store.records import Plan
from rig.store.report import Severity


def level(plan: Plan, raw: RawFinding, no_verdict: bool) -> Severity | None:
    """`None`: it is silenced. The user cannot change an error, or a warning that prevents a verdict."""
    if raw.level != "warning" or no_verdict or raw.code == "run.stall":
        return raw.level
    if _named(raw, plan.silence):
        return None
    return "error" if plan.strict or _named(raw, plan.promote) else "warning"


def _named(raw: RawFinding, entries: Iterable[str]) -> bool:
    for entry in entries:
        code, _, tensor = entry.partition(":")
        if matches(raw.code, code) and (not tensor or matches_any(raw.tensor or "", [tensor])):
            return True
    return False
