"""Represents a distributed test in pytest's process: each phase waits for the ranks' results."""

import secrets
import shutil
import sys
import warnings
from collections.abc import Callable

import pytest

from rig.errors import UsageError
from rig.store.folder import RunFolder
from rig.testing import checking, fixtures, marker, measuring, outcome, ownership
from rig.testing.messages import Reported, TestSpec
from rig.testing.outcome import Weight
from rig.testing.supervisor import TestRank, TestSupervisor
from rig.testing.template import Template

_DEFAULT_SECONDS = 300


class TestProxy:
    def __init__(self, item: pytest.Function, template_for: Callable[[pytest.Item], Template]) -> None:
        self._item, self._template_for = item, template_for
        self._supervisor: TestSupervisor | None = None
        self._original: Reported | None = None  # a rank's report, to be shown in place of this process's
        self._sections: list[tuple[str, str]] = []
        self._failed = False
        self.outer_timeout: float | None = None

    def setup(self) -> None:
        item, self._failed = self._item, False
        marks = ownership.marks(item)
        try:
            options = marker.options(item, marks)
        except UsageError as error:
            raise pytest.fail.Exception(f"@pytest.mark.{marks[0].name}: {error}", pytrace=False) from None
        copies, tmp_path = fixtures.copies(item), fixtures.shared_tmp_path(item)
        template, run_id = self._template_for(item), secrets.token_hex(8)
        invocation, names, coverage = template.invocation, marker.names(item), measuring.settings(item)
        folder = RunFolder(invocation.basetemp / "ranks" / run_id)
        spec = TestSpec(invocation, names, options, folder, run_id, 0, tmp_path, copies, coverage)
        self._supervisor = supervisor = TestSupervisor(spec)
        supervisor.start(template.server, captured=item.config.getoption("capture") != "no")
        self._supervise(supervisor, lambda rank: rank.set_up)
        if any(rank.device == "virtual" for rank in supervisor.ranks):
            item.user_properties.append(marker.EMULATED)
        if not all(rank.set_up for rank in supervisor.ranks):
            self._conclude(supervisor, "setup", "call")

    def call(self) -> None:
        supervisor = self._supervisor
        assert supervisor is not None
        self._supervise(supervisor)
        report = checking.judge(self._item.nodeid, supervisor) if supervisor.spec.options.checked else None
        cause = outcome.first_cause(supervisor, ("call",))
        if report is not None and checking.fails(report, cause):
            self._failed = True
            pytest.fail(str(report), pytrace=False)
        if report is not None and checking.is_expected_crash(report, cause, supervisor):
            self._failed = True
            return
        if report is not None and report.findings and (cause is None or cause.weight is not Weight.SKIP):
            self._sections.append(("The rig's report", str(report)))
        self._conclude(supervisor, "call")

    def teardown(self) -> None:
        if (supervisor := self._supervisor) is None:
            return
        self._supervisor = None
        try:
            if self._item.config.getoption("setuponly", False):
                self._supervise(supervisor)
        finally:
            supervisor.stop("interrupt")
        measuring.merge(rank.folder.coverage for rank in supervisor.ranks)
        self._repeat_warnings(supervisor)
        if not self._failed:
            self._conclude(supervisor, "teardown")
            shutil.rmtree(supervisor.spec.folder.path, ignore_errors=True)

    def complete(self, report: pytest.TestReport) -> None:
        """Put the rank's own traceback and output into this process's report."""
        original, self._original = self._original, None
        if original is not None:
            blank = {"nodeid": report.nodeid, "location": report.location, "keywords": {}, "when": report.when}
            own = pytest.TestReport._from_json({**blank, **original.report})
            report.outcome = own.outcome
            report.longrepr = tuple(own.longrepr) if isinstance(own.longrepr, list) else own.longrepr
            vars(report).pop("wasxfail", None)
            if hasattr(own, "wasxfail"):
                report.wasxfail = own.wasxfail
        report.sections.extend(self._sections)
        if report.when == "teardown":
            self._sections, self.outer_timeout = [], None

    def _supervise(self, supervisor: TestSupervisor, enough: Callable[[TestRank], bool] = lambda rank: False) -> None:
        try:
            # With `func_only`, pytest-timeout gives its limit only after the setup.
            supervisor.supervise(supervisor.spec.options.timeout or self.outer_timeout or _DEFAULT_SECONDS, enough)
        except BaseException as error:  # Ctrl-C, or another plugin's alarm
            self._failed = True
            supervisor.stop("interrupt" if isinstance(error, KeyboardInterrupt) else "stall")
            self._sections.append(("Ranks", outcome.positions(supervisor, None)))
            raise

    def _conclude(self, supervisor: TestSupervisor, *phases: str) -> None:
        """Return if the phases passed on every rank, and otherwise raise what pytest expects of their outcome."""
        cause = outcome.first_cause(supervisor, phases)
        self._take_properties(supervisor)
        if cause is None:
            if phases == ("call",):
                self._sections += [section for rank in supervisor.ranks for section in outcome.output(rank)]
            return
        self._failed, self._original = cause.weight is not Weight.SKIP, cause.reported
        shown = [] if phases == ("teardown",) else [cause.rank] if cause.rank else supervisor.ranks
        self._sections += [section for rank in shown for section in outcome.output(rank)]
        if cause.reported is None:
            pytest.fail(f"{cause.headline}\n{outcome.positions(supervisor, cause)}", pytrace=False)
        if cause.reported.raised:
            self._sections.insert(0, ("Ranks", outcome.positions(supervisor, cause)))
        _end_as(cause.reported)

    def _take_properties(self, supervisor: TestSupervisor) -> None:
        for rank in supervisor.ranks:
            for name, value in rank.reports[-1].report["user_properties"] if rank.reports else ():
                if (name, value) not in self._item.user_properties:
                    self._item.user_properties.append((name, value))

    def _repeat_warnings(self, supervisor: TestSupervisor) -> None:
        for each in dict.fromkeys(warned for rank in supervisor.ranks for warned in rank.warnings):
            known = (getattr(sys.modules.get(module), name, None) for module, name in each.categories)
            message = warnings.WarningMessage(each.message, next(filter(None, known)), each.filename, each.lineno)
            details = {"warning_message": message, "nodeid": self._item.nodeid, "when": "runtest", "location": None}
            self._item.ihook.pytest_warning_recorded.call_historic(kwargs=details)


def _end_as(reported: Reported) -> None:
    """Other plugins see this exception; the report gets the rank's own."""
    if reported.exits:
        pytest.exit(reported.report["longrepr"])
    if not reported.error:
        return
    if not reported.raised:
        pytest.skip(reported.error)
    if "wasxfail" in reported.report:
        pytest.xfail(reported.report["wasxfail"])
    pytest.fail(reported.error, pytrace=False)
