import os
import pty
import subprocess
import sys
from dataclasses import replace

import pytest

from rig.report.model import Report
from rig.report.terminal import show
from rig.report.wording import numbered
from rig.store.report import CheckResult, Finding, RunSummary


def report_of(*findings):
    run = RunSummary(id="0", name="mine.Recsys", strategy="ddp", world_size=4, device="virtual", dtype="fp32", out="/o")
    checks = {"step": CheckResult(status="failed", compared=1200)}
    return Report(verdict="fail", emulated=True, findings=list(findings), checks=checks, run=run)


def finding(id, **fields):
    return Finding(id=id, **{"code": "step.skipped", "severity": "error", "message": "M.", "fix": "F.", **fields})


def test_a_report_reads_like_a_compiler_error():
    first = finding(1, step=3, ranks=[1, 2, 3], tensor="items.weight", where="model.py:31")
    assert str(report_of(first, finding(2, caused_by=1, code="step.weights-differ"))).splitlines() == [
        "FAIL  mine.Recsys  ddp x 4  emulated GPUs  fp32",
        "",
        "error step.skipped   step 3, items.weight, ranks 1-3, model.py:31",
        "  M.",
        "  fix: F.",
        "  following from it: step.weights-differ",
        "",
        "  step       failed       1,200 updates",
        "",
        "details: /o/report.json",
    ]


def test_a_family_with_a_warning_has_no_bare_pass():
    checks = dict.fromkeys(["step", "data"], CheckResult(status="passed", compared=2))
    report = replace(report_of(finding(1, severity="warning")), checks=checks)
    assert "  step       passed, 1 warning  2 updates\n  data       passed       2 comparisons" in str(report)


def test_a_run_that_broke_off_lists_the_unchecked_families_on_one_line():
    unchecked = dict.fromkeys(["gradient", "step", "data"], CheckResult(status="not_checked", compared=0))
    crashed, ended = (
        replace(report_of(finding(1)), checks={"run": CheckResult(status=status, compared=1), **unchecked})
        for status in ("failed", "passed")
    )
    assert [line for line in str(crashed).splitlines() if "not checked" in line] == [
        "  not checked, since the run ended early: gradient, step, data"
    ]
    assert str(ended).count("not checked") == 3


def test_many_findings_fit_one_screen():
    many = [finding(id, tensor=f"layer{id}", message="line\n" * 500) for id in range(1, 300)]
    assert len(str(report_of(*many)).splitlines()) < 25


def test_users_text_stays_text(capsys):
    show(report_of(finding(1, tensor="[bold]x[/bold]", message="\x1b[2J\rgone")))
    assert "[bold]x[/bold]\n  \\x1b[2J\\rgone" in capsys.readouterr().out


def test_numbered():
    assert [numbered("rank", each) for each in ([1], [1, 0], [0, 2, 3, 4, 7])] == [
        "rank 1",
        "ranks 0, 1",
        "ranks 0, 2-4, 7",
    ]


SLOW = """
import time
from rig.workloads.spmm import Spmm

class Slow(Spmm):
    def batch(self, *arguments):
        time.sleep(0.2)
        return super().batch(*arguments)
"""


@pytest.mark.slow
def test_a_terminal_gets_colour_and_a_progress_bar(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    ours, theirs = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    arguments = [sys.executable, "-m", "rig", "workload._target_=slow.Slow", "strategy=single"]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        while b"report.json" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert b"\x1b[1;32mPASS" in shown
    assert b"/10" in shown
