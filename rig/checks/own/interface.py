"""All that a user's check can see and do. It is public, and independent of the journal's format."""

from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from rig.checks.findings import Count, Output, RawFinding, Skip
from rig.report.codes import Code

CODES_MADE: ContextVar[set[str]] = ContextVar("codes_made")
"""The codes of the findings that the running check has made. With them the rig notices a forgotten `yield`."""


@dataclass(frozen=True, kw_only=True)
class TensorView:
    """A parameter, a buffer or a tensor attribute, as one rank holds it."""

    name: str
    role: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    layout: str
    trainable: bool
    replicas: tuple[int, ...]
    """The ranks that should hold the same values as this rank. Empty if no wrapper synchronises the tensor."""


@dataclass(frozen=True, kw_only=True)
class GradientView:
    """The gradient that an optimizer was given."""

    layout: str
    max_abs: float
    """NaN if any entry is not finite."""
    fingerprint: str
    local_norm: float | None
    """The L2 norm of the stored values before the ranks reduced them. `None` if the step recorded no reduction."""
    reduced_norm: float | None
    """The same right after the reduction, and so before any clipping."""


@dataclass(frozen=True, kw_only=True)
class UpdateView:
    """One optimizer step for one parameter on one rank."""

    rank: int
    name: str
    optimizer: str
    lr: float | None
    settings: Mapping[str, str]
    gradient: GradientView | None
    weights_fingerprint: str | None
    """After the update. `None` if the optimizer raised."""
    where: str | None
    share: int | None = None
    """In light mode, which sixteenth of the rows the fingerprints, norms and `max_abs` cover. `None`: all."""


@dataclass(frozen=True, kw_only=True)
class StepView:
    """What all ranks did in one training step. It is read-only."""

    number: int
    world_size: int
    """The number of processes."""
    losses: Mapping[int, float]
    """By rank. NaN if the loss was not finite."""
    tensors: Mapping[int, Mapping[str, TensorView]]
    """By rank and name."""
    updates: tuple[UpdateView, ...]


class Check:
    """The base class of a user's check. The rig makes a new instance, without arguments, each time it judges a run."""

    codes: Sequence[Code] = ()
    """The codes that it can report. They share one family, which is the part before the dot."""

    def see(self, step: StepView) -> Iterable[Output] | None:
        """Called for each step, in order. Yield what `finding`, `compared` and `skipped` return."""
        return None

    def finish(self) -> Iterable[Output] | None:
        """Called after the last recorded step, also if the run ended early."""
        return None

    @staticmethod
    def finding(
        code: str, message: str, *, tensor: str | None = None, ranks: Iterable[int] = (), where: str | None = None
    ) -> Output:
        """The report keeps the first finding of each code and tensor."""
        CODES_MADE.get(set()).add(code)
        return RawFinding(code, message, tensor, tuple(ranks), where=where)

    @staticmethod
    def compared(number: int = 1) -> Output:
        """A check that never yields this is reported as not checked."""
        return Count(number)

    @staticmethod
    def skipped(what: str, reason: str) -> Output:
        return Skip(what, reason)
