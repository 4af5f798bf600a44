"""A run's result, as users get it."""

from dataclasses import dataclass

from rig.errors import RunFailed
from rig.report.terminal import render
from rig.store.report import ReportRecord


@dataclass(frozen=True)
class Report(ReportRecord):
    def raise_on_failure(self) -> None:
        """Raise `rig.RunFailed` unless the run passed, or reproduced what `expect` names."""
        __tracebackhide__ = True  # pytest then points at the caller
        if self.exit_code:
            raise RunFailed(str(self))

    def __str__(self) -> str:
        return render(self).plain
