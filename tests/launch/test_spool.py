"""The spool and the live judge, on journals that the test writes."""

import os
import shutil
import socket
import tempfile
import threading
import time
from contextlib import closing
from multiprocessing.connection import Pipe
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from rig.checks.registry import BUILT_IN
from rig.cli.main import main
from rig.launch import following, presence, spool, verdicts
from rig.launch.progress import LatestStep
from rig.launch.spool import Spool
from rig.rank.spec import idle_beside, spool_of
from rig.store import writer
from rig.store.events import ALGORITHM, Phase
from rig.store.folder import RunFolder, encode
from rig.store.records import Plan
from rig.store.run import StoredRun
from rig.store.writer import JournalWriter
from tests.checks import stored
from tests.clusters.needs import wait_until
from tests.toys import TwoOptimizers, my_rank

PLAN = Plan(run_id="it", name="it", ranks=1, strategy="watch", world_size=1, device="cpu")


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (path := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    monkeypatch.setattr(writer, "HEAD_BYTES", 0)
    return path


def spooling(path, plan=PLAN):
    run = StoredRun(RunFolder(path / "out"), plan)
    (folder := run.rank(0)).path.mkdir(parents=True)
    (own := Spool(run, 0)).add(folder, 0)
    local = own.path and spool_of(own.path, folder)
    return run, own, JournalWriter(folder.journal, "it", 0, ALGORITHM, local)


def steps(run):
    return [event.step for event in run.journals()[0]]


def test_a_rank_that_never_closes_its_journal_loses_nothing_and_leaves_no_spool(tmp_path, temporary):
    run, own, journal = spooling(tmp_path)
    assert (own.path.parent, own.path.stat().st_mode & 0o777) == (temporary, 0o700)
    seen = [own.progress()]
    for step in range(5):
        journal.write(Phase(name="backward", step=step))
        seen.append(own.progress())
        assert seen[-1] not in seen[:-1]
    idle_beside(spool_of(own.path, run.rank(0))).write_bytes(b"the last pause")
    own.finish(run.rank(0))
    assert (journal.is_local, steps(run), run.rank(0).idle.read_bytes()) == (True, [*range(5)], b"the last pause")
    assert not spool_of(own.path, run.rank(0)).exists()
    assert (own.close(), own.progress(), list(temporary.iterdir())) == ("", seen[-1], [])


def test_an_idle_ranks_last_event_is_stored_without_waiting_for_the_period(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "period", lambda *_: 600)
    run, own, journal = spooling(tmp_path)
    with closing(own):
        for step in range(3):
            journal.write(Phase(name="backward", step=step))
        assert steps(run) == [0]
        own.is_idle = True
        wait_until(lambda: steps(run) == [0, 1, 2], 10)


def test_on_several_nodes_the_first_lines_are_synced_for_the_others(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    run, own, _ = spooling(tmp_path, replace(PLAN, nodes=2))
    with closing(own):
        own.progress()
        wait_until(lambda: run.rank(0).journal.stat().st_ino in synced, 10)


def test_without_a_temporary_folder_all_events_go_to_the_runs_folder(tmp_path, temporary):
    temporary.rmdir()
    run, own, journal = spooling(tmp_path)
    before = own.progress()
    for step in range(3):
        journal.write(Phase(name="backward", step=step))
    assert (own.path, own.progress() != before, steps(run), own.close()) == (None, True, [0, 1, 2], "")


def test_a_segment_that_cannot_be_written_is_reported(tmp_path):
    run, own, journal = spooling(tmp_path)
    run.rank(0).segment(0).mkdir()
    for step in range(3):
        journal.write(Phase(name="backward", step=step))
    assert own.close() == "File exists"


def test_the_progress_bar_follows_a_rank_into_its_segments(tmp_path):
    run, own, journal = spooling(tmp_path)
    run.folder.plan.write_bytes(encode(run.plan))
    latest, seen = LatestStep(run.folder), []
    for step in range(4):
        journal.write(Phase(name="backward", step=step))
        own._ranks[run.rank(0)].flush()
        seen.append(latest())
    assert (seen, own.close()) == ([0, 0, 1, 2], "")  # a step is packed once the next has begun


class Spooling(TwoOptimizers):
    """Its ranks use their spools at once, and at one step rank 0 may delete all spools."""

    def __init__(self, spools=None, done=None):
        self.spools, self.done = spools, done

    def after_backward(self):
        writer.HEAD_BYTES = 0
        if self.spools and self.step == 5 and my_rank() == 0:
            shutil.rmtree(next(self.spools.glob("rig-spool-*")))
        time.sleep(0.1 if self.spools else 0)
        if self.done and self.step == 49:
            self.done.touch()


def test_a_workload_passes_through_its_spool_and_trains_on_if_that_is_deleted(run, temporary):
    report = run(Spooling(), steps=12, parity=False)
    segments = RunFolder(Path(report.run.out)).rank(0, 1).segments()
    assert (report.verdict, report.run.steps, segments) == ("pass", 12, [0]), str(report)
    report = run(Spooling(temporary, done := temporary / "done"), steps=50, timeout=3, parity=False)
    assert done.exists()
    assert (report.verdict, "is full, or was deleted" in str(report.findings)) == ("incomplete", True), str(report)


def test_only_a_spool_of_this_host_that_nobody_holds_is_deleted(tmp_path, temporary, monkeypatch):
    _, held, _ = spooling(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another node")
        remote = temporary / f"{spool._prefix()}unlocked"
    abandoned, fresh, link = (temporary / f"{spool._prefix()}{name}" for name in ("abandoned", "fresh", "link"))
    for path in remote, abandoned, fresh, (users := temporary / "rig-spool-analysis"):
        path.mkdir()
    link.symlink_to(users)
    for path in held.path, remote, abandoned, users:
        os.utime(path, (0, 0))
    spooling(tmp_path / "next")[1].close()
    assert set(temporary.iterdir()) == {held.path, remote, fresh, link, users}
    held.close()


@pytest.mark.parametrize(("kind", "local"), [("ext4", True), ("nfs4", False), ("fuse.fuse-overlayfs", True)])
def test_a_temporary_folder_on_the_network_is_not_used(kind, local, tmp_path, temporary, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="lustre"), SimpleNamespace(mountpoint=str(tmp_path), fstype=kind)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert spool._local_folder() == (temporary if local else Path("/tmp"))


def unfinished(path):
    """A healthy run of which no rank has ended."""
    run = stored.ddp().store(path)
    for rank in run.ranks():
        rank.ending.unlink()
        rank.journal.write_bytes(rank.journal.read_bytes().rpartition(b'{"kind":"finished"')[0])
    verdicts.store(run.folder, verdicts.pending(run.folder, run.plan, "The run has not ended."))
    return run


def test_rig_report_tells_a_running_job_from_a_killed_one_and_writes_none_of_its_files(tmp_path, capsys):
    run, arguments = unfinished(tmp_path / "out"), ["report", str(tmp_path / "out"), "--to", str(tmp_path / "page")]
    with closing(presence.Presence(run.folder)):
        wait_until(run.folder.alive.exists, 10)
        before = sorted(run.folder.path.rglob("*"))
        assert main(arguments) == 3
        assert sorted(run.folder.path.rglob("*")) == before
    shown = capsys.readouterr().out
    assert (" running " in shown.splitlines()[0], "judged up to step" in shown, "killed" in shown) == (
        True,
        True,
        False,
    )
    assert "This run was in progress at" in (tmp_path / "page/report.html").read_text()
    assert main(arguments) == 3
    assert "or its launcher was killed" in capsys.readouterr().out
    assert 'http-equiv="refresh"' not in (tmp_path / "page/report.html").read_text()


@pytest.mark.parametrize(("host", "age", "running"), [(None, 0, False), ("other", 0, True), ("other", 100, False)])
def test_a_killed_launcher_is_known_by_its_process_or_else_by_its_silence(host, age, running, tmp_path):
    (folder := RunFolder(tmp_path)).alive.parent.mkdir()
    folder.alive.write_bytes(encode({"host": host or os.uname().nodename, "pid": 2**22 + 1}))
    os.utime(folder.alive, (folder.alive.stat().st_mtime - age,) * 2)
    assert presence.is_in_progress(folder) == running


def test_the_live_judge_saves_its_state_and_leaves_another_programs_page_alone(tmp_path):
    run, (ours, theirs) = unfinished(tmp_path / "out"), Pipe()
    run.folder.page.write_text("mine")
    (thread := threading.Thread(target=following.follow, args=(theirs, BUILT_IN, 0, 0))).start()
    ours.send([run])
    wait_until(run.folder.judge_state(0).exists, 10)
    ours.send(None)
    thread.join()
    with pytest.raises(EOFError):  # it has sent no error
        ours.recv()
    assert run.folder.page.read_text() == "mine"
