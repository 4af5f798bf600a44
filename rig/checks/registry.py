"""Which checks judge a run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from rig.checks.adjacency import AdjacencyCheck
from rig.checks.agreement import AgreementCheck
from rig.checks.changes import ChangeCheck
from rig.checks.check import Context, JournalCheck
from rig.checks.data import DataCheck
from rig.checks.dropped import DroppedCheck
from rig.checks.epochs import EpochCheck
from rig.checks.eval_mode import EvalModeCheck
from rig.checks.exchanges import ExchangeCheck
from rig.checks.features import FeatureCheck
from rig.checks.files import FileCheck
from rig.checks.fused import FusedCheck
from rig.checks.gradient import GradientCheck
from rig.checks.hand_shards import HandShardCheck
from rig.checks.held_out import HeldOutCheck
from rig.checks.loads import LoadCheck
from rig.checks.meanings import MeaningCheck
from rig.checks.noise import NoiseCheck
from rig.checks.one_process import OneProcessCheck
from rig.checks.overflow import OverflowCheck
from rig.checks.own import loading
from rig.checks.own.adapter import OwnCheck
from rig.checks.packing import PackingCheck
from rig.checks.parity import ParityCheck
from rig.checks.pipelines.factors import StageFactorCheck
from rig.checks.pipelines.gradients import StageGradientCheck
from rig.checks.pipelines.rates import StageRateCheck
from rig.checks.pipelines.samples import StageSampleCheck
from rig.checks.placement import PlacementCheck
from rig.checks.reduction import ReductionCheck
from rig.checks.reference_run import ReferenceRunCheck
from rig.checks.replicated_inputs import ReplicatedInputCheck
from rig.checks.restores import RestoreCheck
from rig.checks.resumes import ResumeCheck
from rig.checks.run import RunCheck
from rig.checks.saves import SaveCheck
from rig.checks.schedules import ScheduleCheck
from rig.checks.shards import ShardCheck
from rig.checks.shares import ShareCheck
from rig.checks.shuffles import ShuffleCheck
from rig.checks.spikes import SpikeCheck
from rig.checks.step import StepCheck
from rig.checks.tables import TableCheck
from rig.config.spelling import nearest, unknown
from rig.errors import UsageError
from rig.patterns import matches
from rig.report.codes import CODES, Entry


@dataclass(frozen=True)
class Checks:
    factories: tuple[Callable[[Context], JournalCheck], ...]
    codes: Mapping[str, Entry]
    declared: list[loading.Declared] = field(default_factory=list)
    """The user's own checks."""

    @property
    def own(self) -> list[str]:
        return [each.family for each in self.declared]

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
        for key, entries in (("expect", expect), ("silence", silence), ("promote", promote)):
            for entry in entries:
                pattern = entry.partition(":")[0]
                if not any(code == entry if key == "expect" else matches(code, pattern) for code in self.codes):
                    hint = f" Did you mean {guess}?" if (guess := nearest(pattern, self.codes)) else ""
                    raise UsageError(f"{key}: {entry!r} is no finding code.{hint} `rig explain` lists them.")
        families = dict.fromkeys(code.family for code in self.codes.values())
        for name in (each for each in require if each not in families):
            raise UsageError(f"{'--' * flags}require: {unknown('family', name, families)}")


# They run in this order. A report lists the families in it, and it breaks ties between findings.
_BUILT_IN = (
    PlacementCheck,
    GradientCheck,
    StageGradientCheck,
    OverflowCheck,
    DroppedCheck,
    PackingCheck,
    ReductionCheck,
    ExchangeCheck,
    StepCheck,
    SaveCheck,
    FileCheck,
    LoadCheck,
    RestoreCheck,
    ReplicatedInputCheck,
    AgreementCheck,
    ShardCheck,
    FusedCheck,
    StageFactorCheck,
    StageRateCheck,
    HandShardCheck,
    ChangeCheck,
    ShareCheck,
    TableCheck,
    ScheduleCheck,
    EvalModeCheck,
    MeaningCheck,
    DataCheck,
    ShuffleCheck,
    EpochCheck,
    HeldOutCheck,
    NoiseCheck,
    AdjacencyCheck,
    SpikeCheck,
    FeatureCheck,
    StageSampleCheck,
    ResumeCheck,
    ParityCheck,
    OneProcessCheck,
    ReferenceRunCheck,
    RunCheck,
)
BUILT_IN = Checks(_BUILT_IN, CODES)


def load(modules: Sequence[str] = ()) -> Checks:
    """The built-in checks, those of entry points, and those in `modules`."""
    own = loading.load(modules)
    factories = BUILT_IN.factories + tuple(partial(OwnCheck, each) for each in own)
    codes = {name: code for each in own for name, code in each.codes.items()}
    return Checks(factories, CODES | codes, own)
