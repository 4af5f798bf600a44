"""Where checks put their findings, and say how much they compared and what they could not."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rig.report.codes import CODES
from rig.report.model import Severity, Skipped


@dataclass(eq=False)
class Draft:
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
    cause: "Draft | None" = None

    @property
    def level(self) -> Severity:
        return self.severity or CODES[self.code].severity

    @property
    def root(self) -> "Draft":
        return self if self.cause is None else self.cause.root


class Ledger:
    def __init__(self) -> None:
        self._drafts: dict[tuple[str, str | None], Draft] = {}
        self.compared: Counter[str] = Counter()
        self.skipped: defaultdict[str, dict[Skipped, None]] = defaultdict(dict)
        self.spoilt: set[str] = set()  # families whose hooks failed

    @property
    def drafts(self) -> list[Draft]:
        return list(self._drafts.values())

    def add(self, draft: Draft, key: str | None = None) -> Draft:
        """Keep the first finding of each code and tensor (or `key`), with every rank that showed it in that step."""
        kept = self._drafts.setdefault((draft.code, key or draft.tensor or draft.where or draft.message), draft)
        if draft.level == "error" and kept.level != "error":
            kept.severity, kept.message, kept.case = "error", draft.message, draft.case
            kept.where = kept.where or draft.where
        if kept.step == draft.step:
            kept.ranks = sorted({*kept.ranks, *draft.ranks})
        return kept

    def find(self, *codes: str) -> list[Draft]:
        return [draft for draft in self._drafts.values() if draft.code in codes]

    def first(self, *codes: str) -> Draft | None:
        return next(iter(self.find(*codes)), None)

    def first_error(self, *codes: str) -> Draft | None:
        return next((draft for draft in self.find(*codes) if draft.level == "error"), None)

    def skip(self, family: str, what: str, reason: str) -> None:
        self.skipped[family][Skipped(what=what, reason=reason)] = None
