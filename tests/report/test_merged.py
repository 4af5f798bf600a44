"""`rig report`: the matrix, JSON, JUnit and the page, the last in a real browser."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rig.checks import heat_map, judge
from rig.cli.main import main
from rig.launch import attempts, verdicts
from rig.report import charts, module_table
from rig.store.folder import RunFolder
from rig.store.records import Plan
from rig.store.report import CheckResult, Deviation, HeatMap, ModuleErrors
from rig.store.run import StoredRun
from tests.clusters.needs import need
from tests.toys import Toy

SAMPLE = Path(__file__).parents[1] / "samples/run-format-1"
HOSTILE = '</pre></title><script>document.title="x"</script><img src=x>]]>&amp;[bold]\x1b[2J\x00\uffff'
SPELT_OUT = HOSTILE.replace("\x1b", "\\x1b").replace("\x00", "\\x00").replace("\uffff", "\\uffff")


@pytest.fixture
def drifted():
    return judge.judge(StoredRun.open(RunFolder(SAMPLE)))


def put(folder, report):
    folder.mkdir(parents=True)
    verdicts.store(RunFolder(folder), report)


def modules(count, wrong=None, name="culprit"):
    """From `wrong` on, the outputs differ, and the later ones more."""
    return [
        ModuleErrors(
            name=name if row == wrong else f"blocks.{row}",
            output=Deviation(1e-7 if wrong is None or row < wrong else row * 1e-6, 1e-5),
            parameter_gradients=Deviation(0.0, 0.0),
            first_wrong=row == wrong,
        )
        for row in range(count)
    ]


@pytest.fixture
def heap(tmp_path, drifted):
    """Eleven passing runs, and a failing one in which every piece of the user's text is hostile."""
    for number in range(11):
        run = replace(drifted.run, name=f"model{number // 2}", strategy=("ddp", "dp")[number % 2])
        put(
            tmp_path / f"a{number:02}",
            replace(drifted, verdict="pass", findings=[], expect=[], expected=False, run=run),
        )
    finding = replace(drifted.findings[0], message=HOSTILE, tensor=HOSTILE, where=HOSTILE, fix=HOSTILE)
    hostile = replace(
        drifted,
        expect=[],
        expected=False,
        findings=[finding],
        run=replace(drifted.run, name=HOSTILE, command=HOSTILE, strategy="watch"),
        heat_map=HeatMap(rows={HOSTILE: "==!w"}),
        modules=modules(1000, wrong=500, name=HOSTILE),
        checks={"unheard-of": CheckResult(status="passed", compared=2)},
        losses={0: [(0, 1e308), (1, None), (2, -1e308)], 1: []},
    )
    put(tmp_path / "b<i>", hostile)
    return tmp_path


def test_the_heat_map_shows_where_divergence_began(drifted):
    first, rows = drifted.findings[0], drifted.heat_map.rows
    assert next(iter(rows)) == first.tensor
    assert re.fullmatch(rf"={{{first.step}}}!w*", rows[first.tensor])
    assert all(re.fullmatch(rf"={{{first.step}}}[!w]+", row) for row in rows.values())


def test_the_heat_map_of_a_long_healthy_run_is_bounded(run, monkeypatch):
    monkeypatch.setattr(heat_map, "MOST_COLUMNS", 4)
    monkeypatch.setattr(heat_map, "MOST_ROWS", 2)
    drawn = run(Toy(), steps=9).heat_map
    assert (drawn.stride, list(drawn.rows.values()), drawn.omitted) == (4, ["===", "==="], 1)


def test_a_thinned_loss_keeps_its_spike():
    losses = {0: [(step, 9.0 if step == 333 else 1.0) for step in range(1000)]}
    assert charts.loss_chart(losses, [], most_points=40).high == 9.0


@pytest.mark.parametrize(
    ("count", "wrong", "layout"),
    [
        (40, 20, [(40, False, 20)]),
        (1000, 500, [(6, False, 0), (489, True, 0), (11, False, 6), (488, True, 488), (6, False, 6)]),
        (1000, None, [(6, False, 0), (988, True, 0), (6, False, 0)]),
    ],
)
def test_a_long_table_of_modules_is_folded_around_the_first_wrong_one(count, wrong, layout):
    found = module_table.stretches(modules(count, wrong))
    assert [(len(each.modules), each.folded, each.wrong) for each in found] == layout


def test_a_bar_is_logarithmic_with_the_tolerance_in_the_middle():
    pairs = [(0, 0), (1e-30, 1e-5), (1e-7, 1e-5), (1e-5, 1e-5), (1e-3, 1e-5), (1e308, 1e-5), (1, 0)]
    assert [module_table.bar(Deviation(*pair)) for pair in pairs] == [0, 0, 25, 50, 75, 100, 100]


def test_the_page_of_one_run_has_every_module(tmp_path, drifted):
    put(tmp_path / "run", replace(drifted, modules=modules(1000, wrong=500)))
    main(["report", str(tmp_path / "run")])
    names = re.findall(r"<code>(blocks\.\d+|culprit)</code>", (tmp_path / "run/report.html").read_text())
    assert names == [each.name for each in modules(1000, wrong=500)]


def test_users_text_stays_text(heap, capsys):
    assert main(["report", str(heap)]) == 1
    shown = capsys.readouterr().out
    assert (SPELT_OUT in shown, "\x1b" in shown) == (True, False)
    assert re.search(r"run +dp x 3 +ddp x 3 +watch x 3\nmodel0 +pass +pass +-\n", shown)
    suite = ElementTree.parse(heap / "junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["12", "1", "0"]
    assert suite.find("testcase/failure").get("message") == SPELT_OUT
    merged = json.loads((heap / "report.json").read_text())
    assert (merged["verdict"], merged["cells"][-1]["findings"][0]["message"]) == ("fail", HOSTILE)
    assert main(["report", str(heap)]) == 1  # its own files do not make the folder a run


def test_exit_codes_follow_the_order(tmp_path, drifted):
    plain = replace(drifted, expect=[], expected=False)
    for code, changes in [(0, {"verdict": "pass"}), (3, {"verdict": "incomplete"}), (1, {}), (2, {"refused": True})]:
        put(tmp_path / str(code), replace(plain, **changes))
        assert main(["report", str(tmp_path)]) == code


def test_a_damaged_report_is_no_pass(tmp_path, drifted):
    put(tmp_path / "good", drifted)
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/report.json").write_text('{"format": 1, "verdict": "pa')
    assert main(["report", str(tmp_path)]) == 3
    assert ElementTree.parse(tmp_path / "junit.xml").find("testsuite/testcase/error") is not None


def test_runs_in_deeper_folders_are_not_overlooked(tmp_path, drifted):
    put(tmp_path / "good", drifted)
    put(tmp_path / "monday/array/bad", replace(drifted, expect=[], expected=False))
    for empty in ("monday/array/absent", "logs/old", "tuesday/damaged"):
        (tmp_path / empty).mkdir(parents=True)
    (tmp_path / "tuesday/damaged/run.json").write_text("{")
    (tmp_path / "monday/up").symlink_to(tmp_path)
    assert main(["report", str(tmp_path)]) == 1
    assert {
        cell["folder"]: cell["outcome"] for cell in json.loads((tmp_path / "report.json").read_text())["cells"]
    } == {
        "good": "reproduced",
        "monday/array/absent": "incomplete",
        "monday/array/bad": "fail",
        "tuesday/damaged": "incomplete",
    }


@pytest.mark.parametrize("name", ["report.html", "junit.xml", "report.json", "sweep.json"])
def test_somebody_elses_file_is_not_overwritten(name, tmp_path, capsys):
    for _ in range(2):  # its own files are
        assert main(["report", str(SAMPLE), "--to", str(tmp_path / "own")]) == 0
    (theirs := tmp_path / "to" / name).parent.mkdir()
    theirs.write_text('{"mine": 1}')
    assert main(["report", str(SAMPLE), "--to", str(theirs.parent)]) == 2
    assert str(theirs.parent) in capsys.readouterr().err
    assert [path.read_text() for path in theirs.parent.iterdir()] == ['{"mine": 1}']


def test_a_file_in_the_way_does_not_hide_the_verdict(heap, capsys):
    (heap / "junit.xml").write_text("<testsuites/>")
    assert main(["report", str(heap)]) == 1
    assert f"did not write {heap / 'junit.xml'}" in capsys.readouterr().err
    assert (heap / "junit.xml").read_text() == "<testsuites/>"
    assert json.loads((heap / "report.json").read_text())["verdict"] == "fail"


def test_a_single_run_gets_the_page_and_keeps_its_files(tmp_path):
    assert main(["report", str(SAMPLE), "--to", str(tmp_path / "to")]) == 0
    assert sorted(path.name for path in (tmp_path / "to").iterdir()) == ["junit.xml", "report.html", "report.json"]
    assert "step.hyperparameters-differ" in (tmp_path / "to/report.html").read_text()
    assert not (SAMPLE / "report.html").exists()


def test_a_run_whose_ranks_are_not_known_yet(tmp_path, capsys):
    folder = RunFolder(tmp_path)
    plan = attempts.begin(folder, Plan(run_id="a", name="a.py", ranks=0, strategy="watch", world_size=0, device="cpu"))
    assert judge.judge(StoredRun(folder, plan)).heat_map is None
    assert main(["report", str(tmp_path)]) == 3
    assert capsys.readouterr().out.startswith("INCOMPLETE  a.py  watch  cpu")
    assert "No rank has begun" in folder.page.read_text()


def test_ranks_that_never_got_into_the_plan_are_found(tmp_path):
    folder = RunFolder(shutil.copytree(SAMPLE, tmp_path / "run"))
    folder.report.unlink()
    folder.plan.write_text(json.dumps(json.loads(folder.plan.read_text()) | {"ranks": 0, "world_size": 0}))
    folder.ranks(0).symlink_to("3")
    assert verdicts.current(folder).findings[0].code == "step.hyperparameters-differ"


PROBE = """<iframe src="report.html" width="1100" height="800"></iframe><pre id="seen"></pre><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const visible = () => all(".run").filter(run => run.offsetHeight).map(run => run.id);
  const before = visible();
  all(".matrix a")[0].click();
  const box = selector => page.querySelector("#run-11 " + selector).getBoundingClientRect();
  seen.textContent = JSON.stringify({
    before, after: visible(), cells: all(".matrix a").length, injected: all("script, img, link, h2 i").length,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    message: page.querySelector("#run-11 .finding pre").textContent,
    label: page.querySelector("#run-11 .heat code").textContent,
    firstWrong: all("#run-11 .modules .first code").filter(name => name.offsetHeight).map(name => name.textContent),
    moduleRows: all("#run-11 .modules code").length,
    errorAt: (box("rect.error").left - box(".heat svg").left) / box(".heat svg").width,
    lines: all("#run-1 .loss path").filter(path => path.getTotalLength() > 500).length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
};
</script>"""


@pytest.mark.browser
def test_the_page_in_a_browser(heap, tmp_path_factory):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    need(browser, "Chromium is not installed: apt-get install chromium")
    main(["report", str(heap)])
    (heap / "probe.html").write_text(PROBE)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--allow-file-access-from-files", f"--user-data-dir={tmp_path_factory.mktemp('browser')}", "--dump-dom"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    done = subprocess.run([browser, *flags, (heap / "probe.html").as_uri()], capture_output=True, text=True)
    assert json.loads(unescape(re.search(r'<pre id="seen">(.*?)</pre>', done.stdout)[1])) == {
        "before": ["run-11"],
        "after": ["run-1", "run-11"],
        "cells": 12,
        "injected": 0,
        "fetched": 0,
        "message": SPELT_OUT,
        "label": SPELT_OUT,
        "firstWrong": [SPELT_OUT],
        "moduleRows": 23,
        "errorAt": pytest.approx(0.5, abs=0.01),
        "lines": 3,
        "overflows": False,
    }
