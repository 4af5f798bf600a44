import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent, indent

import pytest

import rig
from rig.checks import registry
from rig.checks.judge import judge
from rig.cli.main import main
from rig.launch import verdicts
from rig.store.events import Gradient, Loss, Updated
from rig.store.folder import RunFolder, encode
from tests.checks.packed import followed
from tests.checks.stored import BIAS, PARAMETERS, TABLE, ddp, single

ROOT = Path(__file__).parents[2]
EXAMPLE = str(ROOT / "examples/gradient_check.py")
LARGE = "limits.large-gradient"
QUIET = "def see(self, step): pass"


def source(body, code="mine.bad", severity="error", name="Mine"):
    """The body begins at line 4."""
    codes = f"codes = [rig.Code({code!r}, {severity!r}, 'A cause.', 'Repair NAME.')]"
    return f"import rig, sys\nclass {name}(rig.Check):\n    {codes}\n{indent(dedent(body).strip(), '    ')}\n"


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    """Writes a module into the working directory."""
    monkeypatch.chdir(tmp_path)

    def module(text, name="mine.py"):
        (tmp_path / name).write_text(text)
        return name

    yield module
    sys.modules.pop("my_checks", None)


def judged(run, *modules):
    return judge(run.store("run"), registry.load(modules))


def exploding(**plan):
    return ddp(**plan).change(Gradient, BIAS, step=[2, 3], peak=101.0)


def codes(report):
    return [each.code for each in report.findings]


def views(run, module):
    checks = registry.load([module(source("seen = []\ndef see(self, step): self.seen.append(step)"))])
    judge(run.store("run"), checks)
    return sys.modules[str(Path("mine.py").resolve())].Mine.seen


def test_the_page_shows_the_example():
    shown = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-checks.md").read_text(), re.S)[1]
    assert Path(EXAMPLE).read_text().endswith(shown)


def test_the_example_reports_the_first_large_gradient():
    report = judged(exploding(), EXAMPLE)
    (finding,) = report.findings
    assert (finding.code, finding.step, finding.ranks, finding.tensor) == (LARGE, 2, [0, 1], BIAS)
    assert finding.fix == f"Clip the gradient of {BIAS}, or scale the loss down."
    assert (report.verdict, report.checks["limits"].status) == ("fail", "failed")


def test_the_example_passes_a_gradient_at_its_limit():
    report = judged(ddp().change(Gradient, BIAS, peak=100.0), EXAMPLE)
    assert (report.verdict, report.checks["limits"].status, report.checks["limits"].compared) == ("pass", "passed", 24)


def test_every_form_of_the_report_has_the_finding_without_the_module(capsys):
    run = exploding(own_checks=["limits"]).store("runs/one")
    verdicts.store(run.folder, judge(run, registry.load([EXAMPLE])))
    for folder in ("runs/one", "runs"):
        assert main(["report", folder]) == 1
        assert LARGE in capsys.readouterr().out
        for name in ("report.json", "report.html", "junit.xml"):
            assert "has an entry of size 101" in Path(folder, name).read_text()


def test_the_summary_of_several_runs_names_the_warnings_of_a_pass(module, capsys):
    for name in ("one", "two"):
        ddp().store(f"runs/{name}")
    path = module(source("def finish(self): yield self.finding('mine.bad', 'x')", severity="warning"))
    assert main(["report", "runs", "--check", path]) == 0
    assert "warning mine.bad in 2 runs that passed" in capsys.readouterr().out


def test_a_run_cannot_pass_without_a_check_that_it_had():
    report = judged(exploding(own_checks=["limits"]))
    assert (report.verdict, codes(report)) == ("incomplete", ["run.not-checked"])


@pytest.mark.parametrize(
    ("policy", "severities", "exit_code"),
    [
        ({}, ["warning"], 0),
        ({"silence": ["mine.*:head"]}, [], 0),
        ({"silence": ["mine.bad:table"]}, ["warning"], 0),
        ({"promote": ["mine.bad"]}, ["error"], 1),
        ({"promote": ["mine.bad"], "expect": ["mine.bad"]}, ["error"], 0),
        ({"require": ["mine"]}, ["warning", "warning"], 3),
    ],
)
def test_the_policy_applies(module, policy, severities, exit_code):
    path = module(
        source("def finish(self): yield self.finding('mine.bad', 'x', tensor='head.bias')", severity="warning")
    )
    registry.load([path]).validate(**policy)
    report = judged(ddp(**policy), path)
    assert ([each.severity for each in report.findings], report.exit_code) == (severities, exit_code)
    if policy:
        with pytest.raises(rig.UsageError, match="mine"):
            registry.BUILT_IN.validate(**policy)


def test_a_check_that_compared_nothing_is_not_checked(module):
    result = judged(ddp(), module(source("def see(self, step): yield self.skipped('it', 'why')"))).checks["mine"]
    assert (result.status, [(each.what, each.reason) for each in result.skipped]) == ("not_checked", [("it", "why")])


def test_findings_without_a_tensor_do_not_grow_with_the_steps(module):
    report = judged(ddp(), module(source("def see(self, step): yield self.finding('mine.bad', f'{step.number}')")))
    assert [each.message for each in report.findings] == ["0"]


def test_the_view(module):
    run = ddp().change(Loss, rank=1, step=1, value=None).change(Gradient, BIAS, rank=1, step=1, peak=None)
    steps = views(run.cut(step=3, after=Updated).drop(Updated, step=3), module)
    assert [(step.number, step.world_size) for step in steps] == [(0, 2), (1, 2), (2, 2), (3, 2)]
    step = steps[1]
    assert step.losses[0] == 0.5
    assert math.isnan(step.losses[1])
    table = step.tensors[1][TABLE]
    assert (table.role, table.shape, table.device, table.replicas) == ("parameter", (30, 4), "cuda:1", (0, 1))
    assert [(each.rank, each.name) for each in step.updates] == [(rank, name) for rank in (0, 1) for name in PARAMETERS]
    first, second = (each for each in step.updates if each.name == TABLE)
    assert (first.optimizer, first.lr, dict(first.settings)) == ("SparseAdam", 0.01, {"lr": "0.01", "eps": "1e-08"})
    assert (first.gradient.layout, first.gradient.max_abs) == ("COO", 0.5)
    assert first.weights_fingerprint == second.weights_fingerprint != steps[0].updates[0].weights_fingerprint
    assert first.gradient.reduced_norm == second.gradient.reduced_norm
    assert first.gradient.local_norm != second.gradient.local_norm
    assert math.isnan(step.updates[-1].gradient.max_abs)
    assert steps[3].updates[0].weights_fingerprint is None


def test_one_process_has_no_norms_and_no_replicas(module):
    step = views(single(), module)[0]
    assert (step.updates[0].gradient.reduced_norm, step.tensors[0][TABLE].replicas) == (None, ())


FAILURES = {
    "def see(self, step): 1 / 0": ("ZeroDivisionError", "mine.py:4"),
    f"def __init__(self): raise KeyError('k')\n{QUIET}": ("KeyError: 'k'", "mine.py:4"),
    f"def __init__(self, limit): pass\n{QUIET}": ("limit", None),
    "def see(self, step): sys.exit(0)": ("SystemExit", "mine.py:4"),
    "def see(self, step): yield self.compared()\ndef finish(self): raise GeneratorExit": ("GeneratorExit", "mine.py:5"),
    "def see(self, step): __import__('json').loads('')": ("JSONDecodeError", "mine.py:4"),
    "def see(self, step): __import__('pytest').skip('no')": ("Skipped", "mine.py:4"),
    "def see(self, step): step.losses[0] = 0": ("TypeError", "mine.py:4"),
    "def see(self, step): step.updates[0].gradient.max_abs = 0": ("FrozenInstanceError", "mine.py:4"),
    "def see(self, step): step.updates[0].settings['lr'] = '0'": ("TypeError", "mine.py:4"),
    "def see(self, step): yield 'too large'": ("it yielded 'too large'", None),
    "def see(self, step): return False": ("not iterable", None),
    "def see(self, step): yield self.finding('step.skipped', 'x')": ("not in its `codes`", None),
    "def see(self, step): yield self.finding('mine.bad', 3)": ("`message` must be a string", None),
    "def see(self, step): yield self.finding('mine.bad', 'x', tensor=step)": ("`tensor` must be a string", None),
    "def see(self, step): yield self.finding('mine.bad', 'x', ranks=[2])": ("no rank 2", None),
    "def see(self, step): yield self.compared(); self.finding('mine.bad', 'x')": ("never yielded", None),
    "def see(self, step): yield self.compared(); return self.finding('mine.bad', 'x')": ("never yielded", None),
    "def see(self, step): yield self.compared(-1)": ("negative", None),
    "def see(self, step): yield self.compared(0.5)": ("integer", None),
    "def see(self, step): yield self.skipped(None, 'x')": ("`what` must be a string", None),
}


@pytest.mark.parametrize("body", FAILURES)
def test_a_failing_check_costs_the_pass_and_nothing_else(module, body):
    run = ddp(strict=True, silence=["*"]).store("run")
    checks = registry.load([module(source(body)), EXAMPLE])
    report = judge(run, checks)
    assert (report.verdict, codes(report)) == ("incomplete", ["run.check-failed"])
    says, where = FAILURES[body]
    assert says in report.findings[0].message
    assert report.findings[0].where == where
    assert [report.checks[each].status for each in ("mine", "limits", "step")] == ["not_checked", "passed", "passed"]
    assert not followed(run, checks).has_error


def test_an_error_from_before_the_failure_stays(module):
    report = judged(ddp(), module(source("def see(self, step):\n  yield self.finding('mine.bad', 'x')\n  1 / 0")))
    assert (report.verdict, codes(report)) == ("fail", ["mine.bad", "run.check-failed"])


def test_a_check_may_keep_only_its_worst_finding(module):
    body = """
        def see(self, step): self.worst = self.finding('mine.bad', f'{step.number}')
        def finish(self): yield self.worst
    """
    assert [each.message for each in judged(ddp(), module(source(body))).findings] == ["3"]


def test_expect_is_not_met_without_a_check_that_the_run_had():
    assert judged(exploding(own_checks=["limits"], expect=["run.crash"]).crash("boom", step=3)).exit_code == 1


def restarted(first, *modules):
    """A healthy run after the attempt `first`, both judged with these modules."""
    run, checks = ddp(), registry.load(modules)
    run.earlier = [first]
    run = run.store("run")
    run.folder.earlier_report(0).write_bytes(encode(judge(first.store("first"), checks)))
    report = judge(run, checks)
    verdicts.store(run.folder, report)
    return report


def test_a_restart_does_not_undo_a_failed_check(module):
    path = module(source("def see(self, step): yield self.compared(1 // (3 - step.world_size))"))
    report = restarted(ddp(ranks=3), path)
    assert (report.verdict, codes(report)) == ("incomplete", ["run.check-failed"])
    assert main(["report", "run", "--check", module(source(QUIET), "repaired.py")]) == 0


def test_a_new_check_sees_the_attempt_before_a_restart():
    assert restarted(exploding(ranks=3).crash("boom", step=3)).verdict == "pass"
    assert main(["report", "run", "--check", EXAMPLE]) == 1
    for rank in range(3):
        shutil.rmtree(f"run/attempt-0/rank-{rank}")
    assert main(["report", "run", "--check", EXAMPLE]) == 3


def test_an_error_before_a_restart_is_not_lost_with_its_report():
    assert restarted(exploding(), EXAMPLE).verdict == "fail"
    RunFolder(Path("run")).earlier_report(0).unlink()
    assert main(["report", "run", "--check", EXAMPLE]) == 3


def test_a_later_warning_does_not_hide_an_error_before_a_restart(module):
    body = "def finish(self): yield self.finding('mine.bad', 'x')"
    report = restarted(ddp(strict=True), module(source(body, severity="warning")))
    assert (report.verdict, [each.severity for each in report.findings]) == ("fail", ["error", "warning"])


def test_a_repaired_check_meets_its_requirement_when_judged_again(module):
    run = ddp(require=["mine"], own_checks=["mine"]).store("run")
    verdicts.store(run.folder, judge(run, registry.load([module(source(QUIET))])))
    repaired = module(source("def see(self, step): yield self.compared()"), "repaired.py")
    assert (main(["report", "run"]), main(["report", "run", "--check", repaired])) == (3, 0)


def test_fail_fast_sees_an_error_of_the_users():
    assert followed(exploding().store("run"), registry.load([EXAMPLE])).has_error


def test_odd_text_and_numbers_can_be_stored(module):
    body = """
        def see(self, step):
            import numpy
            yield self.finding('mine.bad', '\\udcff<b>\\x1b', tensor=numpy.str_('w'), ranks=numpy.arange(2))
            yield self.compared(numpy.int64(2))
    """
    run = ddp().store("run")
    verdicts.store(run.folder, judge(run, registry.load([module(source(body))])))
    assert main(["report", "run"]) == 1
    (finding,) = json.loads(Path("run/report.json").read_text())["findings"]
    assert (finding["code"], finding["tensor"], finding["ranks"]) == ("mine.bad", "w", [0, 1])


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("import no_such_module", "cannot import mine.py, at mine.py:1: ModuleNotFoundError"),
        ("import sys\nsys.exit(0)", "at mine.py:2: SystemExit"),
        ("def (", "SyntaxError"),
        ("from rig import Check", "holds no subclass of rig.Check"),
        (source("def check(self, step): pass"), "neither `see` nor `finish`"),
        (source("codes = []"), "must set `codes`"),
        (source("codes = ['mine.bad']"), "must set `codes`"),
        (source("codes = codes * 2"), "twice"),
        (source("codes += [rig.Code('other.bad', 'note', '', '')]"), "several families: mine, other"),
        (source(QUIET, severity="fatal"), "invalid code 'mine.bad'.*fatal"),
        (source(QUIET, code="Bad"), "`family.name`"),
        (source(QUIET, code="step.mine"), "'step', which is built in"),
        (source(QUIET, code="hunt.mine"), "'hunt', which is built in"),
        (source(QUIET) + source(QUIET, code="mine.other", name="Other"), "Other in mine.py uses the family 'mine'"),
    ],
)
def test_a_bad_module_is_refused(module, text, says):
    for _ in range(2):  # a failed import must not be cached as a success
        with pytest.raises(rig.UsageError, match=says):
            registry.load([module(text)])


@pytest.mark.parametrize("name", ["no_such_module", "no_such_file.py", "folder/checks", ".relative", ""])
def test_a_missing_module_is_refused(name):
    with pytest.raises(rig.UsageError, match=f"check: cannot import {name}"):
        registry.load([name])


def test_a_dotted_name_is_found_in_the_working_directory(module):
    module(source(QUIET), "my_checks.py")
    before = list(sys.path)
    assert registry.load(["my_checks", EXAMPLE, "my_checks"]).own == ["mine", "limits"]
    assert sys.path == before


def test_a_subclass_replaces_the_check_whose_codes_it_inherits(module):
    module(Path(EXAMPLE).read_text(), "my_checks.py")
    path = module("from my_checks import LargeGradients\nclass Lenient(LargeGradients):\n    limit = 1e3\n")
    assert judged(exploding(), path).checks["limits"].status == "passed"


@pytest.mark.parametrize("target", ["my_checks", "my_checks:Mine"])
def test_an_entry_point(module, tmp_path, monkeypatch, target):
    module(source(QUIET), "my_checks.py")
    Path("mine-1.dist-info").mkdir()
    module("Name: mine\nVersion: 1\n", "mine-1.dist-info/METADATA")
    module(f"[rig.checks]\nmine = {target}\n", "mine-1.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.load().own == registry.load(["my_checks"]).own == ["mine"]


def test_explain(capsys):
    assert main(["explain", "--check", EXAMPLE, LARGE]) == 0
    assert "cause: An optimizer got a gradient" in capsys.readouterr().out
    assert main(["explain", LARGE]) == 2


@pytest.mark.slow
def test_loading_a_check_imports_no_torch():
    program = f"import sys, rig.checks.registry as r; r.load([{EXAMPLE!r}]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.slow
def test_a_launch_with_one_check_that_fires_and_one_that_raises(module, command):
    module(Path(EXAMPLE).read_text().replace("100.0", "0.0"), "my_checks.py")
    broken = module(source("def see(self, step): sys.exit(0)"))
    done = command("workload=spmm", "device=cpu", "steps=2", "out=run", "--check", "my_checks", "--check", broken)
    assert (done.returncode, f"error {LARGE}" in done.stdout) == (1, True), done.stdout + done.stderr
    report = json.loads(Path("run/report.json").read_text())
    assert {each["code"] for each in report["findings"]} == {LARGE, "run.check-failed"}
    assert (report["run"]["steps"], report["checks"]["step"]["status"]) == (2, "passed")


@pytest.mark.slow
def test_pytest_shows_the_finding(pytester):
    pytester.makepyfile(f"""
        import pytest, torch

        @pytest.mark.distributed(device="cpu", checks={{"check": [{EXAMPLE!r}]}})
        def test_it(rank):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
            model(torch.full((1, 2), 1000.0 + rank)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"*error {LARGE}*weight*"])


@pytest.mark.slow
def test_a_failing_check_does_not_stop_a_watched_script(module, command):
    script = """
        import time, torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(30):
            optimizer.zero_grad()
            model(torch.rand(4, 2)).sum().backward()
            optimizer.step()
            time.sleep(0.1)  # so that the check fails while the script still runs
        print("trained to the end")
    """
    broken = module(source("def see(self, step): sys.exit(1)"))
    done = command("watch", "--fail-fast", "--strict", "--check", broken, module(dedent(script), "train.py"))
    assert (done.returncode, "trained to the end" in done.stdout) == (3, True), done.stdout + done.stderr
    assert "run.check-failed" in done.stdout + done.stderr
