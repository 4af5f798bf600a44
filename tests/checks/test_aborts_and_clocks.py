"""How ranks end under NCCL, and on hosts whose clocks differ."""

import signal

import pytest

from rig.checks import judge
from rig.store import events
from rig.store.events import ENTERING_DDP, Collective, Crashed, Finished, Idle, Phase, Raised, Reduced
from rig.store.folder import RunFolder
from rig.store.records import WATCH, Plan
from rig.store.run import StoredRun
from tests.checks.stored import ending, judged
from tests.toys import roots

IN_USER_CODE = 'Thread 0x01 (most recent call first):\n  File "train.py", line 30 in <module>\n'
IN_BACKWARD = 'Thread 0x01 (most recent call first):\n  File "/lib/torch/_tensor.py", line 9 in backward\n'
ABORTED, STOPPED = ending(-signal.SIGABRT, time=700), ending(-signal.SIGKILL, "peer", 701)


def trained(steps, backend="nccl", clock=0.0):
    """A step takes a tenth of a second."""
    wrapping = events.Wrapping(wrapper="DistributedDataParallel", carried=[], ranks=(0, 1), backend=backend, time=clock)
    journal = [events.Started(torch="2.13.0", device=None, emulated=False, time=clock), wrapping]
    for step in range(steps):
        journal += [
            Phase(name="backward", step=step, time=clock + step / 10),
            Reduced(by="DDP", index=step + 1, gradients=[], step=step, time=clock + step / 10 + 0.05),
        ]
    return journal


def waiting(name="all_reduce", during="backward", backend="nccl", deadline=600.0):
    pending = Collective(name=name, number=7, pending=True, backend=backend, during=during, deadline=deadline)
    return Idle(format=1, since=0.3, seconds=590, stack="", collective=pending)


@pytest.mark.parametrize(
    ("idle", "peer", "says"),
    [
        (waiting(), [], "Rank 0 waits in all_reduce during backward for rank 1, which is in no collective."),
        (waiting(), [Finished(step=2)], "which has finished: rank 1 began no further step"),
        (waiting("broadcast", ENTERING_DDP), [], "Rank 0 waits in broadcast as DDP's forward pass begins for rank 1"),
        (waiting("broadcast", "forward"), [], "Rank 0 waits in broadcast for rank 1"),
    ],
)
def test_nccls_timeout_is_a_stall_of_the_rank_that_never_came(tmp_path, idle, peer, says):
    report = judged(tmp_path, [trained(4), trained(3) + peer], [ABORTED, STOPPED], {0: idle}, {0: IN_USER_CODE})
    assert (roots(report), report.findings[0].ranks) == ([("error", "run.stall", None)], [1])
    assert says in report.findings[0].message


@pytest.mark.parametrize("recorded", [True, False])
def test_a_timeout_after_a_node_died_is_no_fault_of_the_training(tmp_path, recorded):
    dead = ending(-signal.SIGKILL, time=1)
    judged(tmp_path, [trained(4), trained(3)], [ABORTED, dead], {0: waiting()}, {0: IN_USER_CODE})
    folder = RunFolder(tmp_path)
    if not recorded:
        folder.rank(0, 1).ending.unlink()
    plan = Plan(run_id="run", name="run", ranks=2, strategy=WATCH, world_size=2, device="cuda")
    report = judge.judge(StoredRun(folder, plan))
    assert (report.exit_code, report.findings[0].ranks) == (3, [1])
    assert ("warning", "run.stall") in [(each.severity, each.code) for each in report.findings]


def test_ranks_that_time_out_together_make_one_stall(tmp_path):
    report = judged(tmp_path, [trained(4), trained(4)], [ABORTED] * 2, {0: waiting(), 1: waiting(deadline=601.0)})
    assert roots(report) == [("error", "run.stall", None)]
    assert "the same one: the network may have failed" in report.findings[0].message


@pytest.mark.parametrize(
    ("backend", "idle", "code"),
    [
        ("nccl", {0: waiting(deadline=900.0)}, "run.died"),
        ("nccl", {}, "run.died"),
        ("gloo", {0: waiting(backend="gloo")}, "run.collective-mismatch"),
    ],
)
def test_another_abort_is_no_timeout(tmp_path, backend, idle, code):
    stacks = {0: IN_BACKWARD, 1: IN_BACKWARD}
    report = judged(tmp_path, [trained(4, backend), trained(4, backend)], [ABORTED, STOPPED], idle, stacks)
    assert [root for root in roots(report) if root[0] == "error"] == [("error", code, None)]


@pytest.mark.parametrize("skew", [0, -40, 40])
@pytest.mark.parametrize("first", [0, 1])
def test_the_first_crash_leads_whatever_the_clocks_say(tmp_path, first, skew):
    journals = []
    for rank, clock in enumerate([1000, 1000 + skew]):
        message, time = ("out of memory", 0.35) if rank == first else ("the store is gone", 0.6)
        crash = Crashed(errors=[Raised(type="RuntimeError", message=message)], step=3, time=clock + time)
        journals.append([*trained(4, clock=clock), crash])
    report = judged(tmp_path, journals, [ending(1)] * 2)
    assert [each.ranks for each in report.findings] == [[first], [1 - first]]
