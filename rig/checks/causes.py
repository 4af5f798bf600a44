"""Links findings to their root causes, applies the user's policy, and numbers them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rig.checks import policy
from rig.checks.findings import RawFinding
from rig.patterns import matches
from rig.report.codes import CausedBy, Entry
from rig.store.records import Plan
from rig.store.report import Finding

_SEVERITIES = ("error", "warning", "note")


def linked(plan: Plan, found: Sequence[RawFinding], codes: Mapping[str, Entry]) -> Iterator[Finding]:
    """Errors come before warnings, and earlier steps before later ones. Each root cause precedes its consequences."""
    causes = _direct_causes(found, codes)

    def origin(raw: RawFinding) -> RawFinding:
        return origin(causes[raw]) if raw in causes else raw

    levels = {raw: level for raw in found if (level := policy.level(plan, raw, codes[origin(raw).code]))}
    if any(level == "error" and not raw.unless_error for raw, level in levels.items()):
        levels = {raw: level for raw, level in levels.items() if not raw.unless_error}

    def root(raw: RawFinding) -> RawFinding:
        cause = causes.get(raw)
        while cause is not None and cause not in levels:  # it is silenced
            cause = causes.get(cause)
        first = raw if cause is None else root(cause)
        # The verdict counts root causes only, so an error under a warning would let the run pass.
        return raw if levels[raw] == "error" and levels[first] != "error" else first

    def when(raw: RawFinding) -> tuple[int, float]:
        return -1 if raw.step is None else raw.step, raw.time

    def position(raw: RawFinding) -> tuple[object, ...]:
        first = root(raw)
        importance = _SEVERITIES.index(levels[first]), not codes[first.code].no_verdict
        return *importance, *when(first), order[first], raw is not first, *when(raw)

    order = {raw: index for index, raw in enumerate(levels)}
    ids = {raw: number for number, raw in enumerate(sorted(levels, key=position), start=1)}
    for raw, number in ids.items():
        yield Finding(
            id=number,
            caused_by=None if root(raw) is raw else ids[root(raw)],
            code=raw.code,
            severity=levels[raw],
            step=raw.step,
            ranks=list(raw.ranks),
            tensor=raw.tensor,
            where=raw.where,
            message=f"{raw.message}\ntorch said: {raw.quote}" if raw.quote else raw.message,
            fix=codes[raw.code].fix_for(raw.tensor, raw.case),
        )


def _direct_causes(found: Sequence[RawFinding], codes: Mapping[str, Entry]) -> dict[RawFinding, RawFinding]:
    """The cause that the check named, or else the first that the catalogue allows."""
    by_key, order = {raw.key: raw for raw in found}, {raw: index for index, raw in enumerate(found)}
    by_code: dict[str, list[RawFinding]] = defaultdict(list)
    for raw in found:
        by_code[raw.code].append(raw)

    def candidates(raw: RawFinding, rule: CausedBy) -> Iterator[RawFinding]:
        for code in (code for code in by_code if any(matches(code, pattern) for pattern in rule.codes)):
            for other in by_code[code]:
                earlier = (other.step or 0) <= (raw.step or 0) if rule.by_step else order[other] < order[raw]
                same = other.tensor == raw.tensor or not rule.same_tensor
                if earlier and same and (rule.warnings or other.level == "error"):
                    yield other
                    break

    causes = {}
    for raw in found:
        if raw.cause is not None:
            causes[raw] = by_key[raw.cause.key]
        elif not raw.independent and (possible := list(candidates(raw, codes[raw.code].caused_by))):
            causes[raw] = min(possible, key=order.__getitem__)
    for raw in found:
        for code in codes[raw.code].confirms:
            hints = (each for each in by_code[code] if each.level == "warning" or codes[code].may_silence)
            causes |= {hint: raw for hint in hints if hint not in causes}
    return causes
