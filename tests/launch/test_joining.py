"""Supervisors that meet in one folder. Threads stand for the launch's processes, and short programs for its ranks."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from torch.distributed import TCPStore

import rig
from rig.checks.registry import BUILT_IN
from rig.cli.main import main
from rig.config.compose import compose
from rig.launch import interrupts, outside, process_tree, verdicts, workload
from rig.launch.backend import Backend
from rig.launch.execute import execute
from rig.launch.live_judge import LiveJudge
from rig.launch.outside import LaunchInfo
from rig.launch.processes import Rank
from rig.launch.rendezvous import Nodes
from rig.launch.supervisors import heartbeats, joined, node
from rig.launch.supervisors.base import Supervisor
from rig.rank import devices, rendezvous
from rig.rank.spec import RankSpec
from rig.store.folder import RankFolder, RunFolder
from rig.store.records import Ending, Plan
from rig.store.run import StoredRun, read_ending
from tests.checks import stored
from tests.clusters.workloads import Scripted

PLAN = Plan(run_id="", name="it", ranks=0, strategy="watch", world_size=3, device="cpu")
SLEEP = "import time; time.sleep(600)"
HERE = threading.local()


def working(seconds):
    return f"import sys, time\nfor _ in range({seconds * 10}): print(file=open(sys.argv[1], 'a')); time.sleep(0.1)"


class Programs(Backend):
    def __init__(self, out, programs, rank, plan=PLAN, agent="first", announce=print, **attributes):
        launch = LaunchInfo("torchrun", rank, len(programs), rank, len(programs), launch="same", agent=agent)
        super().__init__(msgspec.structs.replace(plan, run_id=secrets.token_hex(8)), out, BUILT_IN, launch, announce)
        vars(self).update(attributes, programs=programs)

    def start(self, run, rank, folder, spool):
        return subprocess.Popen([sys.executable, "-c", self.programs[rank], folder.journal])


@pytest.fixture(autouse=True)
def hosts(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda real=socket.gethostname: getattr(HERE, "host", None) or real())


def launch(out, programs, present=None, each=None, nodes="", **options):
    """`nodes` has a letter for each rank's host."""
    shown = []

    def process(rank):
        HERE.host = nodes[rank : rank + 1]
        try:
            return execute(
                Programs(out, programs, rank, announce=shown.append, **options, **(each or {}).get(rank, {}))
            )
        except rig.UsageError as error:
            return error

    with ThreadPoolExecutor(len(programs)) as pool:
        return list(pool.map(process, present or range(len(programs)))), shown


def causes(out, attempt=0):
    paths = sorted(out.glob(f"attempt-{attempt}/rank-*/ending.json"))
    return [msgspec.json.decode(path.read_bytes(), type=Ending).cause for path in paths]


def test_one_folder_and_one_verdict_that_all_return(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reports, shown = launch(None, ["", "", ""])
    (out,) = (tmp_path / "outputs").iterdir()
    assert reports == shown * 3 == [verdicts.stored(RunFolder(out))] * 3


def test_a_launch_that_was_killed_in_the_rendezvous_costs_the_merged_report_its_pass(tmp_path, monkeypatch):
    stored.ddp().store(tmp_path / "healthy")
    assert main(["report", str(tmp_path)]) == 0
    monkeypatch.setattr(LaunchInfo, "is_orphaned", lambda launch: sys.exit())  # like SIGKILL, it skips the clean-up
    with pytest.raises(SystemExit):
        execute(Programs(tmp_path / "killed", ["", ""], 0))
    assert main(["report", str(tmp_path)]) == 3


def test_a_failed_rank_a_stall_and_fail_fast_each_stop_all(tmp_path, monkeypatch):
    nodes = "aab"
    monkeypatch.setattr(node, "READ_SECONDS", 0.2)
    launch(tmp_path / "a", [SLEEP, SLEEP, "exit(7)"], nodes=nodes)
    launch(tmp_path / "b", ["", SLEEP, SLEEP], nodes=nodes, plan=msgspec.structs.replace(PLAN, timeout=2))
    monkeypatch.setattr(LiveJudge, "must_stop", lambda *_: True)
    launch(tmp_path / "c", [SLEEP] * 3, nodes=nodes)
    assert causes(tmp_path / "a") == ["peer", "peer", "itself"]
    assert causes(tmp_path / "b")[1:] == ["stall", "stall"]
    assert causes(tmp_path / "c") == ["fail-fast"] * 3


def test_one_rank_that_works_on_another_node_is_progress_for_all(tmp_path):
    launch(tmp_path, [SLEEP, SLEEP, working(3)], nodes="abb", plan=msgspec.structs.replace(PLAN, timeout=1.5))
    assert causes(tmp_path) == ["stall", "stall", "itself"]


def test_while_ranks_train_one_supervisor_of_each_node_uses_the_shared_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(node, "READ_SECONDS", 0.2)
    monkeypatch.setattr(heartbeats, "BEAT_SECONDS", 0.2)
    used, exchange, real_open, touch = [], node.NodeLink._exchange, Path.open, Path.touch

    def exchanging(link, now):
        HERE.rank = link._rank if now > 1.5 and not link._is_ending() else None
        exchange(link, now)

    def recording(call):
        def recorded(path, *args, **kwargs):
            used.append((getattr(HERE, "rank", None), path.name))
            return call(path, *args, **kwargs)

        return recorded

    monkeypatch.setattr(node.NodeLink, "_exchange", exchanging)
    monkeypatch.setattr(Path, "open", recording(real_open))
    monkeypatch.setattr(Path, "touch", recording(touch))
    launch(tmp_path, [working(3)] * 4, nodes="abab")
    assert {each for each in used if each[0] is not None} == {(0, "stop"), (0, "node-0"), (1, "stop"), (1, "node-1")}


@pytest.mark.parametrize(("same_user", "stop"), [(True, "peer"), (False, None)])
def test_a_speaker_hears_only_its_own_user_and_survives_a_damaged_message(same_user, stop, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda own=os.getuid(): own if same_user else own + 1)  # noqa: B008
    monkeypatch.setattr(node.NodeLink, "_serve", lambda link: None)
    nodes = Nodes([0, 0], secrets.token_hex(8))
    with closing(node.NodeLink(StoredRun(RunFolder(tmp_path), PLAN), 0, nodes)) as link:
        link._send(b'{"token": "\xff"}', 0)
        link._send(msgspec.json.encode(node._Message(nodes.token, 1, node.Status(stop="peer"), node.News())), 0)
        link._receive()
        link._exchange(0.0)
        assert link.news.stop == stop


def test_a_job_that_stood_suspended_has_neither_stalled_nor_lost_a_node(tmp_path, monkeypatch):
    """To a process that is resumed, the clock has jumped. Here it does so by an hour, once both ranks run."""
    clock, mark = time.monotonic, tmp_path / "running"
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600 * mark.exists())
    program = f"import time; time.sleep(0.5); open({str(mark)!r}, 'w'); time.sleep(1)"
    launch(tmp_path / "out", [program] * 2, plan=msgspec.structs.replace(PLAN, timeout=60))
    endings = [json.loads(path.read_text()) for path in tmp_path.glob("out/attempt-0/rank-*/ending.json")]
    assert [(each["cause"], each["status"]) for each in endings] == [("itself", 0)] * 2


def test_a_restart_is_a_new_attempt_and_another_launch_is_refused(tmp_path):
    launch(tmp_path, ["", ""])
    reports, _ = launch(tmp_path, ["", "", ""])
    assert (reports[2].run.attempt, len(causes(tmp_path, 0)), len(causes(tmp_path, 1))) == (1, 2, 3)
    refusals, shown = launch(tmp_path, ["", ""], agent="second")
    assert (["holds another run" in str(each) for each in refusals], shown) == ([True, True], [])


@pytest.mark.parametrize(
    ("own", "words"),
    [({"problem": rig.UsageError("no such class")}, "no such class"), ({"shared_settings": "a"}, "rank 1 on")],
)
def test_one_ranks_refusal_is_everybodys_and_leaves_no_folder(own, words, tmp_path):
    refusals, _ = launch(tmp_path / "deep/out", ["", ""], each={1: own})
    assert [words in str(each) for each in refusals] == [True, True]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("present", "missing"), [([0], "rank 1"), ([1], "rank 0")])
def test_a_node_that_does_not_see_the_folder(present, missing, tmp_path, monkeypatch):
    monkeypatch.setattr("rig.launch.rendezvous.LEAST_TIMEOUT_SECONDS", 0.2)
    (report,), _ = launch(tmp_path, ["", ""], present=present)
    assert report.exit_code == 3
    assert f"no sign of {missing}" in report.findings[0].message


@pytest.mark.parametrize(("killed", "nodes"), [(1, ""), (1, "a"), (0, "")], ids=["member", "speaker", "judge"])
def test_a_killed_supervisor_is_no_stall_and_the_rest_of_its_node_is_stopped(killed, nodes, tmp_path, monkeypatch):
    monkeypatch.setattr(joined, "LOST_SECONDS", 3)
    monkeypatch.setattr(heartbeats, "_LATE_SECONDS", 1.2)
    monkeypatch.setattr(heartbeats, "BEAT_SECONDS", 0.5)
    program = f"""
import os, signal, time
from rig.checks.registry import BUILT_IN
from rig.launch.backend import Backend
from rig.launch.execute import execute
from rig.launch.outside import LaunchInfo
from rig.store.records import Plan

class Killed(Backend):
    def start(self, *_):
        time.sleep(0.6)
        os.kill(os.getpid(), signal.SIGKILL)

plan = Plan(run_id="it", name="it", ranks=0, strategy="watch", world_size=3, device="cpu", timeout=2)
execute(Killed(plan, {str(tmp_path)!r}, BUILT_IN, LaunchInfo("torchrun", {killed}, 3, 0, 3, launch="same"), print))
"""
    alive, plan = [rank for rank in range(3) if rank != killed], msgspec.structs.replace(PLAN, timeout=2)
    with subprocess.Popen([sys.executable, "-c", program]):
        reports, _ = launch(tmp_path, [SLEEP] * 3, present=alive, nodes=nodes, plan=plan)
    assert [(each.verdict, each.findings[0].code) for each in reports] == [("incomplete", "run.killed")] * 2
    if killed:
        assert (reports[1].findings[0].ranks, causes(tmp_path)) == ([1], ["peer", "itself", "peer"])
    else:
        assert causes(tmp_path) == ["interrupt"] * 2


def test_a_watched_rank_outlives_a_supervisor_that_is_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(joined, "LOST_SECONDS", 0.2)
    monkeypatch.setattr(heartbeats, "BEAT_SECONDS", 600)
    plan = msgspec.structs.replace(PLAN, warn_after=0.1)
    launch(tmp_path, ["import time; time.sleep(3)"] * 2, nodes="ab", plan=plan, peer_timeout=30)
    endings = [read_ending(RunFolder(tmp_path).rank(0, rank)) for rank in range(2)]
    assert [(each.cause, each.status) for each in endings] == [("itself", 0)] * 2


def test_a_heartbeat_is_seen_though_stat_is_stale(tmp_path, monkeypatch):
    """As on NFS, where only opening a file shows what another node has written."""
    run = StoredRun(RunFolder(tmp_path), msgspec.structs.replace(PLAN, ranks=2))
    run.folder.attempt(0).mkdir()
    (heartbeat := heartbeats.Heartbeat(path := run.folder.node(0, 1))).beat(False, 0, 0)
    stale, peers = path.stat(), heartbeats.Peers(run, [0, 1], [1])
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda *_, **__: stale)
        for now in 0, 10, 20:
            os.utime(path, (now, now))
            peers.look(now, 1)
            assert (peers.silence(1), peers.have_stalled(), peers.may_work()) == (0, False, True)
        heartbeat.beat(True, 21, 600)
        peers.look(22, 1)
        assert (peers.have_stalled(), peers.may_work()) == (True, False)
        peers.look(32, 1)
        assert (peers.silence(1), peers.have_stalled(), peers.may_work()) == (10, False, False)


def test_a_rank_that_survives_sigkill_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(process_tree, "KILL_SECONDS", 0.1)
    hung = SimpleNamespace(pid=os.getpid(), poll=lambda: None, send_signal=lambda number: None)
    (own := Supervisor("run")).ranks.append(Rank(hung, RankFolder(tmp_path)))
    own.stop("stall")
    ending = read_ending(RankFolder(tmp_path))
    assert (ending.cause, ending.status) == ("stall", -signal.SIGKILL)


SRUN = {"SLURM_PROCID": "4", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "5", "SLURM_LOCALID": "0"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),  # a batch shell
        (SRUN | {"SLURM_PTY_PORT": "1"}, None),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"RANK": "0"}, None),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2(x2),1", "SLURM_NODEID": "2"}, ("srun", 4, 5, 0, 1)),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "1,4", "SLURM_NODEID": "1"}, ("srun", 4, 5, 0, 4)),
        (SRUN | TORCHRUN, ("torchrun", 3, 8, 1, 2)),
    ],
)
def test_what_counts_as_a_launch(variables, found):
    place = outside.find(variables)
    assert (place and (place.launcher, place.rank, place.ranks, place.local_rank, place.local_ranks)) == found


@pytest.mark.parametrize(("visible", "device"), [(1, "cuda:0"), (4, "cuda:2")])
def test_a_task_that_sees_only_its_own_gpu(visible, device, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: visible)
    assert devices.of_rank(SimpleNamespace(on_gpus=True, rank=6, local_rank=2)) == device


def test_the_launch_overrides_a_scenarios_world_size_and_references_follow():
    config = compose(["+scenario=rank_drift", "+workload.shards=${world_size}"])
    fitted = workload._fitted(config, outside.find(TORCHRUN))
    assert (fitted.world_size, fitted.workload["shards"]) == (8, 8)


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """The message of a command line that is refused under torchrun."""

    def refusal(*arguments, **variables):
        monkeypatch.chdir(tmp_path)
        for name, value in (TORCHRUN | variables).items():
            monkeypatch.setenv(name, value)
        assert (main(["+scenario=dlrm_ddp", *arguments]), list(tmp_path.iterdir())) == (2, [])
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("world_size=2", "world_size=2, but torchrun started 8"),
        ("strategy=dp", "takes one process"),
        ("launcher=slurm", "without torchrun"),
        ("--multirun seed=1,2", "without torchrun"),
    ],
)
def test_what_conflicts_with_a_launch(arguments, words, refusal):
    assert words in refusal(*arguments.split())


@pytest.mark.parametrize(("launcher", "device"), [("local", "cpu"), ("local", "virtual"), ("torchrun", "virtual")])
def test_a_run_on_one_machine_listens_only_on_loopback(launcher, device, run, tmp_path):
    report = run(Scripted("listen", tmp_path), launcher=launcher, device=device)
    assert (report.verdict, report.run.world_size) == ("pass", 2), str(report)
    assert set((tmp_path / "listening").read_text().split()) - {"::1"} == {"127.0.0.1"}


def test_a_rank_refuses_the_store_of_another_run(tmp_path):
    folder, common = RunFolder(tmp_path), {"folder": str(tmp_path), "attempt": 0, "rank": 1, "ranks": 2}
    folder.attempt(0).mkdir()
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    other = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    other.set("run", "theirs/0")
    folder.rendezvous(0).write_text(f"127.0.0.1 {port}")
    assert rendezvous.open_store(RankSpec(run_id="theirs", **common), 60, one_node=False).check(["run"])
    with pytest.raises(ConnectionError, match="belongs to another run"):
        rendezvous.open_store(RankSpec(run_id="ours", **common), 60, one_node=False)


def test_a_time_limits_second_sigterm_is_deferred_too():
    with interrupts.deferred() as arrived:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert arrived == [signal.SIGTERM] * 2


@pytest.mark.parametrize(("ranks", "words"), [(2000, "at most 1,024"), (10**12, "at most 65,536")])
def test_an_absurd_launch_is_refused(ranks, words, refusal):
    assert words in refusal(WORLD_SIZE=str(ranks))


def test_a_requeued_job_does_not_wash_out_wrong_training(run, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert run(Scripted("drift", tmp_path), out=tmp_path / "out").verdict == "fail"
    with pytest.raises(rig.UsageError, match="holds another run"):
        run(Scripted("pass", tmp_path), out=tmp_path / "out")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    report = run(Scripted("pass", tmp_path), out=tmp_path / "out")
    assert (report.exit_code, report.run.attempt) == (1, 1)
    assert report.findings[0].message.startswith("In attempt 0: ")


def test_a_rank_that_vanished_with_its_supervisor_is_not_the_trainings_fault(run, tmp_path):
    report = run(Scripted("killed", tmp_path), out=tmp_path / "out")
    folder = RunFolder(tmp_path / "out")
    folder.rank(0, 1).ending.unlink()
    verdicts.store(folder, replace(report, final=False))
    afresh = verdicts.current(folder)
    assert (afresh.verdict, afresh.findings[0].code) == ("incomplete", "run.evidence-missing")
