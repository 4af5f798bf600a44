"""Applies `silence`, `promote` and `strict` to warnings."""

from collections.abc import Iterable

from rig.checks.findings import RawFinding
from rig.patterns import matches, matches_any
from rig.report.codes import Entry
from rig.store.records import Plan
from rig.store.report import Severity


def level(plan: Plan, raw: RawFinding, code: Entry) -> Severity | None:
    """`None`: it is silenced. The user cannot change a warning that prevents a verdict, or most errors."""
    if code.may_silence and _named(raw, plan.silence):
        return None
    if raw.level != "warning" or code.no_verdict or raw.code == "run.stall":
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
