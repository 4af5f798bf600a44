"""A run's result, as users get it."""

from dataclasses import dataclass
from pathlib import Path

from rig.errors import RunFailed
from rig.report.terminal import render
from rig.store import loading
from rig.store.report import FORMAT, ReportRecord


@dataclass(frozen=True)
class Report(ReportRecord):
    def raise_on_failure(self) -> None:
        """Raise `rig.RunFailed` unless the run passed, or reproduced what `expect` names."""
        __tracebackhide__ = True  # pytest then points at the caller
        if self.exit_code:
            raise RunFailed(str(self))

    def __str__(self) -> str:
        return render(self).plain


def load_report(path: Path) -> Report:
    return loading.load(path, Report, FORMAT, "a report", loading.MAX_REPORT_BYTES)
