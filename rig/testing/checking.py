"""Has the journals of a test with `checks` judged, as those of any other run."""

from rig.checks import judge as judging
from rig.journal.folder import encode, write_atomically
from rig.journal.records import Plan
from rig.report.model import Report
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
        **order.options.policy,
    )
    write_atomically(order.folder.plan, encode(plan))
    for rank in ranks.all:
        write_atomically(rank.files.ending, encode(rank.ending))
    report = judging.judge(order.folder, plan)
    write_atomically(order.folder.report, encode(report))
    return report
