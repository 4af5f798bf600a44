"""The run family on built journals: did every rank reach its end, and if not, which failed first?"""

from signal import SIGABRT, SIGKILL, SIGSEGV, SIGTERM

import pytest

from rig.store.events import (
    ENTERING_DDP,
    AfterUpdate,
    Approximated,
    BeforeUpdate,
    Caught,
    Collective,
    FinalParameter,
    Finished,
    Gradient,
    Idle,
    InvalidSparse,
    OutOfRange,
    Raised,
    Reduced,
    Replicated,
    Started,
    Unchecked,
    Unwatched,
    Updated,
    Updating,
    Wrapping,
)
from rig.store.measurements import RESHARDING, Resumed
from tests.checks.pairs import Found, expect, pair
from tests.checks.stored import BIAS, TABLE, ddp, dp, single

PEER_GONE = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4021"
IN_USER_CODE = 'Thread 0x01 (most recent call first):\n  File "train.py", line 30 in <module>\n'
IN_BACKWARD = 'Thread 0x01 (most recent call first):\n  File "/lib/torch/_tensor.py", line 9 in backward\n'


@pair(Found("run.crash", None, 1, [1], says="out of memory"), leads_to=["run.peer-lost"])
def test_a_crash_makes_the_others_lose_their_connection(faulty):
    return ddp(ranks=3).crash("out of memory", rank=1).crash(PEER_GONE, rank=[0, 2], delay=0.2) if faulty else ddp()


@pair(Found("run.peer-lost", None, 1, [0]), otherwise=[Found("run.crash", None, 1, [0])])
def test_a_connection_that_a_socket_of_the_script_lost_is_no_lost_peer(faulty):
    return ddp().crash("Connection reset by peer", type="RuntimeError" if faulty else "ConnectionResetError")


@pair(Found("run.died", None, 1, [1], says="SIGSEGV"), otherwise=[Found("run.killed", None, 1, [1], says="SIGKILL")])
def test_a_rank_gets_a_fatal_signal(faulty):
    return ddp().cut().end(-SIGKILL, "peer").end(-SIGSEGV if faulty else -SIGKILL, rank=1)


@pair(Found("run.died", None, 3, [1], says="status 2"))
def test_a_rank_exits_with_an_error_after_finishing(faulty):
    return ddp().end(2 * faulty, rank=1)


@pair(Found("run.died", None, 1, [1]), leads_to=["run.peer-lost"], otherwise=[Found("run.peer-lost", None, 1, [0])])
def test_a_rank_exits_with_status_0_in_mid_run(faulty):
    return ddp().crash(PEER_GONE).end(0, "itself" if faulty else "peer", rank=1)


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (InvalidSparse(name="adj", problem="an index is out of range"), Found("gradient.invalid-sparse", "adj")),
        (OutOfRange(name=TABLE, id=30, rows=30), Found("gradient.id-out-of-range", TABLE)),
    ],
)
def test_a_segmentation_fault_follows_from_a_bad_index(event, cause):
    expect(single().cut().add(event, step=1).end(-SIGSEGV).judge(), cause, leads_to=["run.died"])


@pair(Found("run.aborted-at-exit", None, 3, [1]), otherwise=[Found("run.died", None, 3, [1])])
def test_an_abort_after_finishing_is_a_note(faulty):
    return (ddp() if faulty else ddp().drop(Finished, rank=1)).end(-SIGABRT, rank=1)


@pair(Found("run.killed", None, 1, [0]), leads_to=["run.killed"], otherwise=[Found("run.died"), Found("run.died")])
def test_all_ranks_are_terminated_from_outside(faulty):
    return ddp().cut().end(-SIGTERM if faulty else 1)


@pair(Found("run.killed", None, 1, [0]), otherwise=[Found("run.crash")])
def test_ctrl_c_is_no_crash(faulty):
    return single().crash("", type="KeyboardInterrupt" if faulty else "ValueError")


@pair(Found("run.killed", None, 1, [0]), otherwise=[Found("run.crash")])
def test_a_killed_loader_worker_is_no_crash(faulty):
    return single().crash(f"DataLoader worker (pid 7) is killed by signal: {'Killed' if faulty else 'Bus error'}.")


@pair(Found("run.killed", None, 1, [1]), leads_to=["run.peer-lost"], otherwise=[Found("run.died", None, 1, [1])])
def test_losing_a_killed_peer_is_no_fault_of_the_training(faulty):
    return ddp().crash(PEER_GONE).end(-SIGKILL if faulty else -SIGSEGV, rank=1)


@pair(Found("run.stall", None, 1, [1], says="60 s"), otherwise=[Found("run.killed")])
def test_the_supervisor_ends_a_stall(faulty):
    return ddp().cut(rank=1, step=1).cut(rank=0, step=2).end(-SIGKILL, "stall" if faulty else "interrupt")


@pair(Found("run.stall"), otherwise=[Found("run.killed", None, 1, [1], says="suspended")])
def test_a_suspended_rank_is_no_stall(faulty):
    return ddp().cut().end(-SIGKILL, "stall").end(-SIGKILL, "stall" if faulty else "suspended", rank=1)


@pair(Found("run.stall"), otherwise=[Found("run.crash")])
def test_gloos_timeout_is_a_stall(faulty):
    return ddp().crash(
        "Timed out waiting 3000ms for recv operation to complete" if faulty else "Timed out reading a.csv"
    )


def waiting(name="all_reduce", during="backward", backend="nccl", deadline=600.0, seconds=590):
    pending = Collective(name=name, number=7, pending=True, backend=backend, during=during, deadline=deadline)
    return Idle(format=1, since=4.02, seconds=seconds, stack="", collective=pending)


@pytest.mark.parametrize(("seconds", "warnings"), [(61, ["run.stall"]), (59, [])])
def test_a_script_that_is_interrupted_after_a_long_silence_gets_a_warning(seconds, warnings):
    run = ddp(script=True).cut(step=3).end(-SIGTERM, "interrupt")
    run.idle = {0: waiting(seconds=seconds), 1: Idle(format=1, since=4.02, seconds=seconds, stack="")}
    expect(run.judge(), Found("run.killed"), *(Found(code, None, 3, [1], severity="warning") for code in warnings))


def aborted(idle, backend="nccl"):
    """A native thread aborts rank 0 in step 3, about 700 s after its last event. The supervisor then stops rank 1."""
    run = ddp(script=True, backend=backend, warn_after=None).cut(step=3, after=Reduced)
    run.idle, run.stacks = idle, {0: IN_BACKWARD, 1: IN_BACKWARD}
    return run.end(-SIGABRT, rank=0, delay=700).end(-SIGKILL, "peer", rank=1, delay=701)


@pair(Found("run.stall", None, 3, [1]), otherwise=[Found("run.died", None, 3, [0])])
def test_nccls_abort_is_a_stall_only_after_its_deadline(faulty):
    return aborted({0: waiting(deadline=600.0 if faulty else 900.0)})


@pair(Found("run.collective-mismatch", None, 3, [0]), otherwise=[Found("run.died", None, 3, [0])])
def test_gloo_aborts_when_ranks_meet_in_different_collectives(faulty):
    return aborted({0: waiting(backend="gloo")}, "gloo") if faulty else aborted({})


@pair(Found("run.collective-mismatch", None, 3, [0]), otherwise=[Found("run.stall", None, 3, [1])])
def test_a_mismatch_needs_a_peer_in_a_collective(faulty):
    run = aborted({0: waiting(backend="gloo")}, "gloo")
    run.stacks[1] = IN_BACKWARD if faulty else IN_USER_CODE
    return run


@pytest.mark.parametrize(
    ("idle", "finished", "says"),
    [
        (waiting(), False, "Rank 0 waits in all_reduce during backward for rank 1, which is in no collective."),
        (waiting(), True, "which has finished: rank 1 began no further step"),
        (
            waiting("broadcast", ENTERING_DDP),
            False,
            "Rank 0 waits in broadcast as DDP's forward pass begins for rank 1",
        ),
        (waiting("broadcast", "forward"), False, "Rank 0 waits in broadcast for rank 1"),
    ],
)
def test_nccls_timeout_names_the_rank_that_the_others_wait_for(idle, finished, says):
    run = aborted({0: idle}).cut(rank=1, step=2, after=Reduced)
    run.add(*[Finished()] * finished, rank=1, step=2, after=Reduced).drop(Updating, Updated, step=2)
    run.stacks = {0: IN_USER_CODE}
    expect(run.judge(), Found("run.stall", None, 2, [1], says=says))


@pytest.mark.parametrize("recorded", [True, False])
def test_a_timeout_after_a_node_died_is_no_fault_of_the_training(recorded):
    run = aborted({0: waiting()}).cut(rank=1, step=3).end(-SIGKILL, rank=1)
    if not recorded:
        run.endings[1] = None
    report = run.judge()
    expect(report, Found("run.killed" if recorded else "run.evidence-missing", ranks=[1]), leads_to=["run.stall"])
    assert report.findings[-1].severity == "warning"


def test_ranks_that_time_out_together_make_one_stall():
    report = aborted({0: waiting(), 1: waiting(deadline=601.0)}).end(-SIGABRT, delay=700).judge()
    expect(report, Found("run.stall", says="the same one: the network may have failed"))


@pytest.mark.parametrize("skew", [0, -40, 40])
@pytest.mark.parametrize("first", [0, 1])
def test_the_first_crash_comes_first_whatever_the_clocks_say(first, skew):
    run = ddp().crash("out of memory", rank=first, step=3, after=Reduced)
    run.crash("the store is gone", rank=1 - first, step=3, after=Reduced, delay=2)
    for rank, clock in enumerate([1000, 1000 + skew]):
        for event in run.journals[rank]:
            event.time += clock
    expect(run.judge(), Found("run.crash", ranks=[first]), Found("run.crash", ranks=[1 - first]))


@pair(Found("run.evidence-missing", None, None, [1]))
def test_a_journal_has_no_end(faulty):
    return ddp().drop(Finished, rank=1) if faulty else ddp()


@pair(Found("run.evidence-missing", None, None, [0]), leads_to=["run.evidence-missing"])
def test_no_ending_was_recorded(faulty):
    run = ddp()
    if faulty:
        run.endings = [None, None]
    return run


@pair(Found("run.evidence-missing"), otherwise=[Found("gradient.stale", BIAS)])
def test_fail_fast_explains_missing_ends_only_if_there_is_an_error(faulty):
    return single().change(Gradient, BIAS, stale=not faulty).cut(step=2).end(-SIGKILL, "fail-fast")


@pair(Found("run.approximated", None, 1, [0], says="cudnn"))
def test_an_approximation_is_a_note(faulty):
    return single(device="virtual").add(*[Approximated(what="cudnn", reason="it ran on the CPU")] * faulty, step=1)


@pair(Found("run.not-emulated", None, 1, [0]), otherwise=[Found("run.crash")])
def test_a_kernel_that_the_cpu_lacks_is_a_limit_of_virtual_gpus(faulty):
    return single(device="virtual" if faulty else "cpu").crash("\"pdist\" not implemented for 'Half'")


@pair(Found("run.not-emulated", None, 1, [0]), otherwise=[Found("run.crash")])
def test_the_emulation_raises(faulty):
    return single(device="virtual").crash("CUDA graphs", origin="emulation" if faulty else "training")


@pair(Found("run.rig-failed", None, 1, [1]))
def test_a_hook_fails(faulty):
    return ddp().add(Unchecked(family="step", what="an update", reason="it failed", rig_failed=faulty), rank=1, step=1)


def test_a_rank_that_exits_before_its_first_event_is_no_fault_of_the_training():
    run = single().cut(step=0, after=Started).end(1)
    expect(run.judge(), Found("run.died", None, None, [0]))
    report = run.drop(Started).judge()
    assert (report.verdict, "run.rig-failed" in [each.code for each in report.findings]) == ("incomplete", True)


@pair(Found("run.not-checked", None, 1, [0], remedy="If training escaped the hooks"))
def test_training_takes_place_where_there_are_no_hooks(faulty):
    return single(script=True).add(*[Unwatched(what="An optimizer stepped in a CUDA graph.")] * faulty, step=1)


@pair(Found("run.not-checked", says="reduction"))
def test_a_required_family_had_nothing_to_check(faulty):
    return ddp(ranks=1 if faulty else 2, require=["reduction"])


@pair(Found("run.not-checked", says="step"))
def test_a_required_family_missed_much_of_the_training(faulty):
    return ddp(require=["step"]).add(Unchecked(family="step", what="updates", reason="they are fused", whole=faulty))


@pair(Found("run.not-checked", says="resume"))
def test_the_resume_was_not_compared(faulty):
    return single(resume=2).add(*[Resumed(compared=9)] * (not faulty), step=2, after=Updated)


@pair(Found("run.not-checked", says="another world size"))
def test_the_resume_at_another_world_size_was_not_compared(faulty):
    skipped = Unchecked(family="step", what=RESHARDING, reason="the ranks disagree on bias")
    resharded = skipped if faulty else Resumed(compared=9, world_sizes=(2, 1))
    return single(resume=2).add(Resumed(compared=9), resharded, step=2, after=Updated)


@pair(Found("run.not-checked", says="mine"))
def test_the_runs_own_check_is_not_loaded(faulty):
    return single(own_checks=["mine"] * faulty)


@pair(Found("run.ended-early", None, 3, [0], says="out of memory"))
def test_a_script_catches_an_exception_from_its_loop(faulty):
    caught = Caught(error=Raised(type="RuntimeError", message="out of memory"))
    return single(script=True).add(*[caught] * faulty, step=3, after=Updated)


@pair(Found("run.ended-early", None, 2, [0]))
def test_the_last_steps_of_the_optimizer_raise(faulty):
    return single(script=True).drop(AfterUpdate, name=TABLE, step=[2, 3] if faulty else [1, 2])


@pair(Found("run.nothing-compared", says="No update"))
def test_no_optimizer_steps(faulty):
    run = single().drop(Updating, Updated, step=range(4 if faulty else 3))
    return run.change(FinalParameter, optimized=not faulty, applied=not faulty)


@pair(Found("run.nothing-compared", says="zero"))
def test_every_gradient_is_zero(faulty):
    return ddp().change(Gradient, step=range(4 if faulty else 3), peak=0.0)


@pair(Found("run.nothing-compared", remedy="If no weight changes"))
def test_no_weight_changes_though_the_learning_rate_is_not_zero(faulty):
    run = single().change(BeforeUpdate, swept="same").change(AfterUpdate, weights="same")
    return run.change(Updating, groups=[{"lr": "1e-12" if faulty else "0"}])


@pair(Found("run.nothing-compared", remedy="With strategy dp or ddp"))
def test_data_parallel_never_runs_two_replicas(faulty):
    return dp().change(Replicated, step=range(4 if faulty else 3), replicas=1)


@pair(Found("run.nothing-compared", remedy="With strategy dp or ddp"))
def test_a_ddp_scenario_never_wraps_its_model(faulty):
    """The near miss starts from the same weights, and its ranks agree."""
    run = ddp().drop(Wrapping, Reduced).change(BeforeUpdate, step=0, start="same")
    if faulty:
        run.change(BeforeUpdate, rank=1, step=0, start="other").change(Gradient, rank=1, fingerprint="own")
    return run


def restarted(first, **plan):
    run = ddp(**plan)
    run.earlier = [first]
    return run.judge()


@pytest.mark.parametrize("strict", [False, True])
def test_a_crash_before_a_restart_is_a_warning_unless_strict(strict):
    report = restarted(ddp().crash("out of memory"), strict=strict)
    expect(report, Found("run.crash", severity="error" if strict else "warning", says="attempt 0"))
    assert [(each.verdict, each.codes) for each in report.earlier] == [("fail", ["run.crash"])]


def test_a_restart_does_not_undo_wrong_training():
    expect(restarted(ddp().change(Gradient, BIAS, stale=True)), Found("gradient.stale", BIAS, says="attempt 0"))


def test_a_restart_gets_past_a_kill():
    expect(restarted(ddp().cut().end(-SIGKILL)))
