"""Applies `silence`, `promote` and `strict` to warnings."""

from collections.abc import Iterable, Iterator

from rig.checks.finding_log import RawFinding
from rig.config.spelling import nearest
from rig.errors import UsageError
from rig.patterns import matches, matches_any
from rig.report.codes import CODES
from rig.report.model import Severity
from rig.store.records import Plan


def validate(expect: Iterable[str], silence: Iterable[str], promote: Iterable[str]) -> None:
    """A misspelt code would never match, and nobody would notice."""
    for key, entries in (("expect", expect), ("silence", silence), ("promote", promote)):
        for entry in entries:
            pattern = entry.partition(":")[0]
            if not (entry in CODES if key == "expect" else any(matches(code, pattern) for code in CODES)):
                hint = f" Did you mean {guess}?" if (guess := nearest(pattern, CODES)) else ""
                raise UsageError(f"{key}: {entry!r} is no finding code.{hint} `rig explain` lists them.")


def apply(plan: Plan, raw_findings: Iterable[RawFinding]) -> Iterator[RawFinding]:
    """The findings that remain. Errors, and reasons for having no verdict, are not the user's to change."""
    levels = {raw: _level(plan, raw) for raw in raw_findings}
    for raw, level in levels.items():
        while raw.cause is not None and levels.get(raw.cause) is None:
            raw.cause = raw.cause.cause
        if level == "error" and raw.level != "error" and levels.get(raw.root) != "error":
            raw.cause = None  # or the verdict, which goes by root causes, would miss it
        if level is not None:
            raw.severity = level
            yield raw


def has_error(plan: Plan, raw_findings: Iterable[RawFinding]) -> bool:
    return any(_level(plan, raw) == "error" for raw in raw_findings)


def _level(plan: Plan, raw: RawFinding) -> Severity | None:
    """`None`: it is silenced."""
    if raw.level != "warning" or CODES[raw.root.code].no_verdict or raw.code == "run.stall":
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
