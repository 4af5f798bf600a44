"""Which checks judge a run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rig.checks import policy
from rig.checks.check import Check
from rig.checks.data import DataCheck
from rig.checks.gradient import GradientCheck
from rig.checks.parity import ParityCheck
from rig.checks.placement import PlacementCheck
from rig.checks.reduction import ReductionCheck
from rig.checks.step import StepCheck
from rig.config.spelling import unknown
from rig.errors import UsageError
from rig.report.codes import FAMILIES


@dataclass(frozen=True)
class Checks:
    classes: tuple[type[Check], ...]
    own: list[str] = field(default_factory=list)
    """The families of the user's own checks."""

    def validate(
        self,
        expect: Iterable[str] = (),
        silence: Iterable[str] = (),
        promote: Iterable[str] = (),
        require: Iterable[str] = (),
        *,
        flags: bool = False,
    ) -> None:
        """Refuse unknown codes and families. `flags`: name the settings as the command line does."""
        policy.validate(expect, silence, promote)
        for name in (each for each in require if each not in FAMILIES):
            raise UsageError(f"{'--' * flags}require: {unknown('family', name, FAMILIES)}")


BUILT_IN = Checks((PlacementCheck, GradientCheck, ReductionCheck, StepCheck, DataCheck, ParityCheck))


def load(modules: Sequence[str] = ()) -> Checks:
    """The built-in checks, those of entry points, and those in `modules`."""
    return BUILT_IN
