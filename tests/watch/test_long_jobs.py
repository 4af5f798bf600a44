"""Real ranks that use their spools from the second step on, beside a live judge."""

import subprocess
import sys

from rig.checks import registry
from rig.launch import following, verdicts
from rig.store.folder import RunFolder
from tests.checks.packed import Job, long
from tests.checks.test_long_journals import OWN
from tests.clusters.needs import wait_until

EARLY_JUDGE = """
import sys
from rig.cli.main import main
from rig.launch import live_judge
live_judge.START_SECONDS = 0
sys.exit(main(sys.argv[2:]))
"""
EARLY_SPOOL = """
import runpy
from rig.store import writer
writer.HEAD_BYTES = 0
runpy.run_path("train.py", run_name="__main__")
"""


def test_a_running_job_is_shown_and_a_killed_rank_loses_no_step(start, tmp_path):
    (tmp_path / "early.py").write_text(EARLY_SPOOL)
    (temporary := tmp_path / "tmp").mkdir()
    do = (
        "if rank == 1 and step == 20: net[2].bias.data += 1\n"
        "while step == 30 and not os.path.exists('go'): __import__('time').sleep(0.05)\n"
        "if rank == 1 and step == 40: os.kill(os.getpid(), 9)"
    )
    arguments = "early.py", "--start", "fork", "--steps", 50, "--do", do
    watched = start(*arguments, launcher=("-c", EARLY_JUDGE), TMPDIR=str(temporary))
    folder = RunFolder(watched.out)
    wait_until(lambda: folder.page.exists() and verdicts.live(folder).verdict == "fail", 100)
    assert (verdicts.live(folder).running, "was in progress" in folder.page.read_text()) == (True, True)
    assert (folder.rank(0, 1).segments(), folder.rank(0, 1).idle.exists()) == ([0], False)
    (tmp_path / "go").touch()
    found = {each.code: (each.step, each.ranks) for each in watched.wait().report.findings}
    assert (found["step.weights-differ"], found["run.killed"]) == ((21, [1]), (40, [1]))
    assert ("run.killed" in (page := folder.page.read_text()), "was in progress" in page) == (True, False)
    assert list(temporary.glob("rig-spool-*")) == []


def test_a_running_job_is_shown_with_the_users_checks(tmp_path, monkeypatch):
    (module := tmp_path / "mine.py").write_text(OWN.format(kept=0))
    run = Job(long(own_checks=["mine"]), tmp_path / "run").train(9).stored
    following._Attempt(run, registry.load([str(module)]), 0, lambda: None).advance(is_latest=True)
    verdicts.store(run.folder, verdicts.pending(run.folder, run.plan, "It has begun."))
    monkeypatch.setattr(verdicts, "is_in_progress", lambda folder: True)
    report = verdicts.live(run.folder)
    assert (report.running, report.run.steps, "mine" in report.checks) == (True, 8, True)


def test_fail_fast_works_with_checks_that_no_other_process_can_load(tmp_path):
    program = """
import rig, torch

class Always(rig.Check):
    codes = [rig.Code("mine.always", "error", cause="It always is.", remedy="None.")]
    def see(self, step):
        yield self.finding("mine.always", "Here it is.")

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with rig.watch(out="out", fail_fast=True, check=["__main__"]):
    while True:
        optimizer.zero_grad(); model(torch.ones(1)).square().sum().backward(); optimizer.step()
        __import__("time").sleep(0.02)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "RunFailed" in done.stderr, "error mine.always" in done.stderr) == (1, True, True), done


def test_a_script_whose_spool_is_deleted_trains_on_under_a_timeout(watch, tmp_path):
    (tmp_path / "early.py").write_text(EARLY_SPOOL)
    do = "step == 3 and os.system('rm -r rig-spool-*'); __import__('time').sleep(0.1)"
    watched = watch("--timeout", 5, "early.py", "--steps", 70, "--out", "saved", "--do", do, TMPDIR=str(tmp_path))
    assert (watched.outcome, (tmp_path / "saved").exists()) == ((3, [("warning", "run.evidence-missing", None)]), True)
