"""What a check yields: findings, counts of comparisons, and what it could not check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rig.report.codes import CODES
from rig.store.report import ModuleErrors, Severity

Key = tuple[str, str]


@dataclass(frozen=True, eq=False)
class RawFinding:
    """A finding before it is merged with its duplicates, linked to its cause and numbered."""

    code: str
    message: str
    tensor: str | None = None
    ranks: Sequence[int] = ()
    step: int | None = None
    time: float = 0.0
    where: str | None = None
    severity: Severity | None = None  # None: the code's default
    case: str | None = None  # which of the code's remedies applies
    subject: str | None = None  # tells findings of one code apart, in place of the tensor
    quote: str | None = None  # the exception that torch raised because of it
    cause: "RawFinding | None" = None  # a finding of the same check; it overrides the catalogue's `caused_by`
    independent: bool = False  # the catalogue's `caused_by` does not apply
    unless_error: bool = False  # it is dropped if the run has any other error

    @property
    def key(self) -> Key:
        """Findings with one key are duplicates."""
        return self.code, self.subject or self.tensor or self.where or self.message

    @property
    def level(self) -> Severity:
        return self.severity or CODES[self.code].level

    def as_error(self, proven: bool = True) -> "RawFinding":
        """For a code that is a warning unless the evidence rules out that it was meant."""
        return replace(self, severity="error") if proven else self

    def merged(self, later: "RawFinding") -> "RawFinding":
        """The first finding stays. A duplicate can raise it to an error, and add ranks of the same step."""
        kept = self
        if later.level == "error" and self.level != "error":
            where = self.where or later.where
            kept = replace(kept, severity="error", message=later.message, case=later.case, where=where)
        if later.step == self.step:
            kept = replace(kept, ranks=sorted({*self.ranks, *later.ranks}))
        return replace(kept, quote=later.quote) if later.quote and not self.quote else kept


@dataclass(frozen=True)
class Count:
    """Comparisons that the check made. A family that made none is not checked."""

    number: int = 1


@dataclass(frozen=True)
class Skip:
    what: str
    reason: str
    family: str | None = None  # None: the check's own
    first: bool = False  # the terminal shows only the first few


@dataclass(frozen=True)
class Inconclusive:
    """The family is not checked, whatever it has compared."""

    family: str


@dataclass(frozen=True)
class ModuleTable:
    """For the report. A later one replaces an earlier one."""

    modules: list[ModuleErrors]


Output = RawFinding | Count | Skip | Inconclusive | ModuleTable
