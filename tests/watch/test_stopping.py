"""Stalls, --fail-fast and signals. The ranks are forked by the script where that saves importing torch twice."""

import re
import signal

import psutil

from rig.launch.watch.signals import is_deadlock
from rig.store.events import Collective, Idle
from tests.clusters.needs import wait_until

FORKED = ("train.py", "--start", "fork")
ENDLESS = ("--steps", 10**9, "--do")


def test_a_timeout_ends_a_stall_and_says_who_waits_for_whom(watch):
    watched = watch("--timeout", 6, *FORKED, "--do", "if rank == 1 and step == 2: import time; time.sleep(999)")
    stall = watched.report.findings[0]
    assert (watched.outcome, stall.ranks, stall.step) == ((1, [("error", "run.stall", None)]), [1], 2)
    waits = "Rank 0 waits in (sparse_)?all_reduce during backward for rank 1, which is in no collective"
    assert re.search(waits, stall.message)  # the collective's name depends on the version of torch
    assert "rank 0: at step 3 (last event: backward), in train.py:" in stall.message
    assert " train > " in stall.message


def test_without_a_timeout_a_stall_is_reported_and_may_pass(start, tmp_path):
    pause = "while rank == 0 and step == 2 and not os.path.exists('go'): __import__('time').sleep(0.1)"
    watched = start("--warn-after", 1, *FORKED, "--do", pause)
    assert any("for rank 0, which is in no collective" in line for line in watched.process.stderr)
    meanwhile = watched.report
    assert (meanwhile.verdict, meanwhile.final) == ("incomplete", False)
    assert ("warning", "run.stall") in [(each.severity, each.code) for each in meanwhile.findings]
    (tmp_path / "go").touch()
    assert watched.wait().outcome == (0, [])


def test_a_stall_that_nobody_can_be_told_of_ends_no_job(start, tmp_path):
    watched = start("--warn-after", 0.1, "train.py", "--out", "saved", "--do", "step or __import__('time').sleep(3)")
    watched.process.stderr.close()
    watched.process.wait()
    assert (watched.outcome, (tmp_path / "saved").exists()) == ((0, []), True)


def test_the_process_groups_own_timeout_is_explained_as_a_stall(watch):
    lonely = "dist.barrier(group) if rank else __import__('time').sleep(999)"
    watched = watch(
        *FORKED, "--do", f"import datetime; group = dist.new_group(timeout=datetime.timedelta(0, 4)); {lonely}"
    )
    assert watched.outcome == (1, [("error", "run.stall", None)])
    assert "Rank 1 waits in barrier for rank 0" in watched.report.findings[0].message


def test_a_rank_that_never_comes_is_named(watch, tmp_path):
    (tmp_path / "alone.py").write_text(
        "import pathlib, torch.distributed as dist\n"
        "dist.init_process_group('gloo', pathlib.Path('store').absolute().as_uri(), rank=0, world_size=2)"
    )
    watched = watch("--timeout", 4, "alone.py")
    assert watched.outcome[0] == 1
    assert "Rank 0 waits in init_process_group for rank 1 to call it." in watched.report.findings[0].message


def test_ranks_that_gather_a_checkpoint_after_a_signal_are_in_no_deadlock():
    def waiting(name, number, waited=9):
        collective = Collective(name=name, number=number, pending=True)
        return Idle(format=1, since=0, seconds=10, stack="", collective=collective, waited=waited)

    assert is_deadlock([waiting("barrier", 7), waiting("all_reduce", 7)], 2)
    assert is_deadlock([waiting("barrier", 7)], 2)
    assert not is_deadlock([waiting("all_gather", 7)] * 2, 2)
    assert not is_deadlock([waiting("all_gather", 7, 0), waiting("all_gather", 8, 0)], 2)
    assert not is_deadlock([waiting("barrier", 7), None], 2)


def test_fail_fast_ends_an_endless_job_once_a_checkpoint_is_whole_and_waits_for_no_log(watch, tmp_path):
    do = """
import time
if step == 3:
    net[2].bias.data += rank
    sys.log = open(f'{rank}.csv', 'w')
for name, seconds in (('model.pt', 3), ('optimizer.pt', 0.5)) if (rank, step) == (1, 5) else ():
    with open(name, 'wb') as file:
        time.sleep(seconds)
        file.write(b'whole')
    time.sleep(0.2)
"""
    watched = watch("--fail-fast", *FORKED, *ENDLESS, do)
    assert watched.outcome == (1, [("error", "step.weights-differ", "2.bias")])
    assert [(tmp_path / name).read_bytes() for name in ("model.pt", "optimizer.pt")] == [b"whole"] * 2
    assert "still open" not in watched.stderr


def test_sigterm_lets_a_slow_rank_save_and_is_no_pass(start, tmp_path):
    handler = "lambda *_: (rank or (time.sleep(4), open('saved', 'w')), os._exit(0))"
    do = f"import signal, time; signal.signal(15, {handler}); step == 2 and time.sleep(999)"
    watched = start("--nproc-per-node", 2, "train.py", "--do", do)
    watched.await_step(2)
    wait_until(lambda: len(list(watched.out.glob("*/rank-*/idle.json"))) == 2, 60)
    listening = [each for process in watched.survivors() for each in process.net_connections()]
    assert {each.laddr.ip for each in listening if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    watched.process.terminate()
    assert watched.wait().outcome == (3, [("warning", "run.killed", None)])
    assert (tmp_path / "saved").exists()


def test_ctrl_c_ends_ranks_that_wait_for_each_other(start):
    watched = start("--nproc-per-node", 2, "train.py", "--do", "if step == 2 and rank: dist.barrier()")
    watched.await_step(2)
    wait_until(lambda: len(list(watched.out.glob("*/rank-*/idle.json"))) == 2, 60)
    watched.process.send_signal(signal.SIGINT)
    assert watched.wait().outcome == (3, [("warning", "run.killed", None)])
    assert "so they wait for each other" in watched.report.findings[0].message


def test_sigterm_does_not_wait_for_a_suspended_rank(start):
    watched = start("--nproc-per-node", 2, "train.py", *ENDLESS, "step == 2 and rank and os.kill(os.getpid(), 19)")
    wait_until(lambda: psutil.STATUS_STOPPED in [each.status() for each in watched.survivors()], 120)
    watched.process.terminate()
    assert watched.process.wait(30) == 3
    assert {each.code for each in watched.wait().report.findings} == {"run.killed"}
    assert re.search(r"rank-1 \(process \d+\) is suspended", watched.stderr)


def test_ranks_that_ended_well_are_no_pass_while_their_script_has_not(start, tmp_path):
    lingering = "import runpy, time\nrunpy.run_path('train.py', run_name='__main__')\ntime.sleep(999)"
    (tmp_path / "lingering.py").write_text(lingering)
    watched = start("lingering.py", *FORKED[1:])
    wait_until(lambda: len(list(watched.out.glob("*/rank-*/ending.json"))) == 2, 120)
    watched.process.kill()
    report = watched.wait().report
    assert (report.exit_code, report.findings[0].code) == (3, "run.evidence-missing")
    assert "the script which started them" in report.findings[0].message


def test_a_killed_supervisor_leaves_no_process_and_readable_evidence(start, command):
    watched = start(*FORKED, *ENDLESS, "if rank == 1 and step == 3: net[2].bias.data += 1")
    watched.await_step(6)
    watched.process.kill()
    result = command("report", watched.wait().out)
    assert (result.returncode, "step.weights-differ" in result.stdout) == (1, True)
