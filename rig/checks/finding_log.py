"""Collects the checks' findings, their counts of comparisons, and what they skipped."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rig.report.codes import CODES
from rig.report.model import Severity, Skipped


@dataclass(eq=False)
class RawFinding:
    """A finding whose place in the report is not yet known."""

    code: str
    message: str
    tensor: str | None = None
    ranks: list[int] = field(default_factory=list)
    step: int | None = None
    time: float = 0.0
    where: str | None = None
    severity: Severity | None = None  # None: the code's usual one
    case: str | None = None  # which of the code's remedies applies
    cause: "RawFinding | None" = None

    @property
    def level(self) -> Severity:
        return self.severity or CODES[self.code].severity

    @property
    def root(self) -> "RawFinding":
        return self if self.cause is None else self.cause.root


class FindingLog:
    def __init__(self) -> None:
        self._raw_findings: dict[tuple[str, str | None], RawFinding] = {}
        self.compared: Counter[str] = Counter()
        self.skipped: defaultdict[str, dict[Skipped, None]] = defaultdict(dict)
        self.incomplete_families: set[str] = set()  # families whose hooks failed

    @property
    def raw_findings(self) -> list[RawFinding]:
        return list(self._raw_findings.values())

    def add(self, raw: RawFinding, key: str | None = None) -> RawFinding:
        """Keep the first finding of each code and tensor (or `key`), with every rank that showed it in that step."""
        kept = self._raw_findings.setdefault((raw.code, key or raw.tensor or raw.where or raw.message), raw)
        if raw.level == "error" and kept.level != "error":
            kept.severity, kept.message, kept.case = "error", raw.message, raw.case
            kept.where = kept.where or raw.where
        if kept.step == raw.step:
            kept.ranks = sorted({*kept.ranks, *raw.ranks})
        return kept

    def find(self, *codes: str) -> list[RawFinding]:
        return [raw for raw in self._raw_findings.values() if raw.code in codes]

    def first(self, *codes: str) -> RawFinding | None:
        return next(iter(self.find(*codes)), None)

    def first_error(self, *codes: str) -> RawFinding | None:
        return next((raw for raw in self.find(*codes) if raw.level == "error"), None)

    def skip(self, family: str, what: str, reason: str) -> None:
        self.skipped[family][Skipped(what=what, reason=reason)] = None
