"""Judges the journals of a test with `checks`, like those of any other run."""

from rig.checks import judge as judging
from rig.checks import registry
from rig.launch import verdicts
from rig.report.model import Report
from rig.store.folder import encode, write_atomically
from rig.store.records import Plan
from rig.store.run import StoredRun
from rig.testing.outcome import Cause, Weight
from rig.testing.supervisor import TestSupervisor


def judge(name: str, supervisor: TestSupervisor) -> Report:
    """All ranks must have ended. The test's folder becomes that of a run."""
    spec, size, checks = (
        supervisor.spec,
        supervisor.spec.options.world_size,
        registry.load(supervisor.spec.options.check),
    )
    device = supervisor.ranks[0].device or spec.options.device
    plan = Plan(
        run_id=spec.run_id,
        name=name,
        ranks=size,
        strategy="ddp" if size > 1 else "single",
        world_size=size,
        device=device,
        dtype="",
        own_checks=checks.own,
        timeout=supervisor.timed_out_after,
        require=spec.options.require,
        **spec.options.policy,
    )
    write_atomically(spec.folder.plan, encode(plan))
    return verdicts.conclude(spec.folder, judging.judge(StoredRun(spec.folder, plan), checks))


def fails(report: Report, cause: Cause | None) -> bool:
    """Whether the report is the test's failure, in place of the ranks' own results."""
    if cause is None or cause.weight is Weight.UNEXPECTED_PASS:
        return report.exit_code != 0
    # The `run` check reports a skip as a crash, so only the errors of the other checks count.
    found = {each.code for each in report.findings if each.severity == "error" and each.caused_by is None}
    return cause.weight is Weight.SKIP and any(not code.startswith("run.") for code in found - set(report.expect))


def is_expected_crash(report: Report, cause: Cause | None, supervisor: TestSupervisor) -> bool:
    """Whether the body crashed of the fault that `expect` names, and of nothing that the checks did not see."""
    if cause is None or cause.weight in (Weight.UNEXPECTED_PASS, Weight.SKIP) or not report.expected:
        return False
    errors = (each for rank in supervisor.ranks for each in rank.reports if each.when == "call" and each.raised)
    return all(each.journaled for each in errors)
