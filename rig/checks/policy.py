"""The user's say over warnings: which to silence, and which to count as errors."""

from collections.abc import Iterable, Iterator

from rig.checks.ledger import Draft
from rig.config.spelling import nearest
from rig.errors import UsageError
from rig.journal.records import Plan
from rig.patterns import matches, matches_any
from rig.report.codes import CODES
from rig.report.model import Severity


def validate(expect: Iterable[str], silence: Iterable[str], promote: Iterable[str]) -> None:
    """A misspelt code would never match, and nobody would notice."""
    for key, entries in (("expect", expect), ("silence", silence), ("promote", promote)):
        for entry in entries:
            pattern = entry.partition(":")[0]
            if not (entry in CODES if key == "expect" else any(matches(code, pattern) for code in CODES)):
                hint = f" Did you mean {guess}?" if (guess := nearest(pattern, CODES)) else ""
                raise UsageError(f"{key}: {entry!r} is no finding code.{hint} `rig explain` lists them.")


def apply(plan: Plan, drafts: Iterable[Draft]) -> Iterator[Draft]:
    """The findings that remain. Errors, and reasons for having no verdict, are not the user's to change."""
    levels = {draft: _level(plan, draft) for draft in drafts}
    for draft, level in levels.items():
        while draft.cause is not None and levels.get(draft.cause) is None:
            draft.cause = draft.cause.cause
        if level == "error" and draft.level != "error" and levels.get(draft.root) != "error":
            draft.cause = None  # or the verdict, which goes by root causes, would miss it
        if level is not None:
            draft.severity = level
            yield draft


def has_error(plan: Plan, drafts: Iterable[Draft]) -> bool:
    return any(_level(plan, draft) == "error" for draft in drafts)


def _level(plan: Plan, draft: Draft) -> Severity | None:
    """`None`: it is silenced."""
    if draft.level != "warning" or CODES[draft.root.code].no_verdict or draft.code == "run.stall":
        return draft.level
    if _named(draft, plan.silence):
        return None
    return "error" if plan.strict or _named(draft, plan.promote) else "warning"


def _named(draft: Draft, entries: Iterable[str]) -> bool:
    for entry in entries:
        code, _, tensor = entry.partition(":")
        if matches(draft.code, code) and (not tensor or matches_any(draft.tensor or "", [tensor])):
            return True
    return False
