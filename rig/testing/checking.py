"""Has the journals of a test with `checks` judged, as those of any other run."""

from rig.checks import judge as judging
from rig.report.model import Report
from rig.store.folder import encode, write_atomically
from rig.store.records import Plan
from rig.store.run import StoredRun
from rig.testing.outcome import Cause, Weight
from rig.testing.ranks import Ranks


def judge(name: str, ranks: Ranks) -> Report:
    """All ranks must have ended. The test's folder becomes that of a run."""
    order, size = ranks.order, ranks.order.options.world_size
    device = ranks.all[0].device or order.options.device
    plan = Plan(
        run_id=order.run_id,
        name=name,
        ranks=size,
        strategy="ddp" if size > 1 else "single",
        world_size=size,
        device=device,
        timeout=ranks.timed_out_after,
        require=order.options.require,
        **order.options.policy,
    )
    write_atomically(order.folder.plan, encode(plan))
    for rank in ranks.all:
        write_atomically(rank.files.ending, encode(rank.ending))
    report = judging.judge(StoredRun(order.folder, plan))
    write_atomically(order.folder.report, encode(report))
    return report


def fails(report: Report, cause: Cause | None) -> bool:
    """Whether the report is the test's failure, in place of what the ranks said."""
    if cause is None or cause.weight is Weight.UNEXPECTED_PASS:
        return report.exit_code != 0
    # To the `run` check a skip is a crash. What the others had found by then stands.
    found = {each.code for each in report.findings if each.severity == "error" and each.caused_by is None}
    return cause.weight is Weight.SKIP and any(not code.startswith("run.") for code in found - set(report.expect))


def is_expected_crash(report: Report, cause: Cause | None, ranks: Ranks) -> bool:
    """Whether the body crashed of the fault that `expect` names, and of nothing that the checks did not see."""
    if cause is None or cause.weight in (Weight.UNEXPECTED_PASS, Weight.SKIP) or not report.expected:
        return False
    errors = (each for rank in ranks.all for each in rank.reports if each.when == "call" and each.raised)
    return all(each.journaled for each in errors)
