"""The format of `report.json`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

FORMAT = 1

_Step = Annotated[int, Meta(ge=0, lt=2**53)]

Severity = Literal["error", "warning", "note"]
Verdict = Literal["pass", "fail", "incomplete"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    id: int
    caused_by: int | None = None
    """The id of the finding that this one follows from; `None` for a root cause."""
    code: str
    severity: Severity
    step: int | None = None
    """Counted from 0; `None` before training began, or for the run as a whole."""
    ranks: list[int] = field(default_factory=list)
    """Ranks, or under DataParallel replicas."""
    tensor: str | None = None
    where: str | None = None
    message: str
    fix: str


@dataclass(frozen=True, kw_only=True)
class Skipped:
    what: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    status: Literal["passed", "failed", "not_checked"]
    compared: int
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    id: str
    name: str
    strategy: str
    world_size: int
    device: str
    dtype: str
    autocast: bool = False
    backend: str | None = None
    torch: str | None = None
    kernel: str | None = None
    """What read the tensors."""
    steps: int = 0
    """The steps that were begun."""
    command: str | None = None
    out: str
    nodes: int = 1
    attempt: int = 0


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """An attempt that a restart replaced, or an earlier launch of a watched script."""

    number: int
    verdict: Verdict
    codes: list[str]
    restarted: bool = True


@dataclass(frozen=True, kw_only=True)
class HeatMap:
    """How the ranks compared, by tensor and step. `rig.report.marks` says what each character means."""

    stride: Annotated[int, Meta(ge=1, lt=2**53)] = 1
    """The number of steps in a column. A column shows the worst of them."""
    rows: dict[str, str] = field(default_factory=dict)
    omitted: int = 0
    """Tensors that have no row."""


@dataclass(frozen=True)
class Deviation:
    """Both numbers are relative to the reference's norm."""

    error: float
    threshold: float


@dataclass(frozen=True, kw_only=True)
class ModuleErrors:
    """How one module compared with one process. `None`: that part could not be compared."""

    name: str
    output: Deviation | None = None
    output_gradient: Deviation | None = None
    parameter_gradients: Deviation | None = None
    first_wrong: bool = False
    """Whether the finding names this module."""


@dataclass(frozen=True, kw_only=True)
class ReportRecord:
    format: int = FORMAT
    verdict: Verdict
    expected: bool = False
    """Whether the root-cause errors are exactly those of `expect`."""
    emulated: bool
    findings: list[Finding] = field(default_factory=list)
    checks: dict[str, CheckResult] = field(default_factory=dict)
    expect: list[str] = field(default_factory=list)
    run: RunSummary
    losses: dict[int, list[tuple[_Step, float | None]]] = field(default_factory=dict, repr=False)
    """Each rank's (step, loss), thinned evenly on long runs. `None` is a loss that was not finite."""
    heat_map: HeatMap | None = field(default=None, repr=False)
    modules: list[ModuleErrors] = field(default_factory=list, repr=False)
    """In forward order, at the first step where parity failed, or else at its first step."""
    earlier: list[Attempt] = field(default_factory=list)
    final: bool = True
    """False while the run lasts, and if its launcher was killed."""
    running: bool = False
    """True if the run was known to be in progress when this report was made."""
    refused: bool = False
    """True for a sweep's cell whose configuration was found invalid only on the machine that was to run it."""

    @property
    def exit_code(self) -> int:
        if self.refused:
            return 2
        if self.expect:
            return 0 if self.expected else 1
        return {"pass": 0, "fail": 1, "incomplete": 3}[self.verdict]
