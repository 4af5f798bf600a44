"""--parity: the launches and the extra runs. The corpus has the faults that it finds."""

import signal
import socket
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

from corpus import score
from rig import sandbox
from rig.errors import CannotStart, UsageError
from rig.launch.watch.extra_runs import ExtraRuns, find_protection
from rig.launch.watch.parity import compare
from rig.launch.watch.request import Request
from rig.rank.script import extra_run
from tests.clusters.needs import wait_until
from tests.watch.conftest import SCRIPTS
from tests.watch.test_as_usual import TORCHRUN


def test_parity_args_give_one_process_the_global_batch(watch):
    watched = watch("--nproc-per-node", 2, "--parity", "--parity-args", "--batch 8", "train.py")
    parity = watched.report.checks["parity"]
    assert (watched.outcome, parity.status, parity.compared) == ((0, []), "passed", 5 * 3)
    assert "rig: extra run 2: one process" in watched.stderr


def test_one_process_gets_a_batch_that_the_script_builds_itself(watch):
    watched = watch("--nproc-per-node", 2, "--parity", "train.py")
    parity = watched.report.checks["parity"]
    assert (watched.outcome, parity.status, parity.compared) == ((0, []), "passed", 5 * 3)
    assert "the code that builds a batch" in [each.what for each in parity.skipped]


def test_a_script_that_starts_its_ranks_is_compared_and_writes_its_files_once(watch, tmp_path):
    if sandbox.find() != "overlay":
        pytest.skip("the script's writes need an overlay")
    pytest.importorskip("safetensors")
    (tmp_path / "model.safetensors").write_text("earlier weights")
    (tmp_path / "log.txt").write_text("earlier line\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    watched = watch("--parity", "forking.py", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    assert (watched.process.returncode, [each.code for each in watched.report.findings]) == (
        1,
        ["parity.one-rank-differs"],
    )
    assert "2 x the reference" in watched.report.findings[0].message
    assert (tmp_path / "log.txt").read_text() == "earlier line\nearlier weights\n"


@pytest.mark.parametrize("launcher", [None, (*TORCHRUN, "-m", "--")], ids=["own ranks", "torchrun"])
def test_a_signal_during_an_extra_run_leaves_no_process_or_folder(launcher, start, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    hang = "import time; time.sleep(1000)"
    flags, options = ((), {"launcher": launcher}) if launcher else (("--nproc-per-node", 2), {})
    watched = start(*flags, "--parity", "train.py", "--do", hang, TMPDIR=str(temporary), **options)
    wait_until(lambda: list(temporary.glob("rig-*/recording/progress")), 120)
    watched.process.send_signal(signal.SIGTERM)
    assert watched.wait().outcome == (1 if launcher else 3, [("warning", "run.killed", None)])
    assert not list(watched.out.glob("attempt-0/*/journal.jsonl"))
    assert "interrupted" in watched.stderr
    assert "the script itself" not in watched.stderr
    assert not list(temporary.glob("rig-*"))


def test_without_protection_the_extra_runs_need_a_flag(monkeypatch):
    monkeypatch.setattr(sandbox, "find", lambda: None)
    with pytest.raises(UsageError, match="--unprotected"):
        find_protection(Request(name="train.py", parity=True))
    assert find_protection(Request(name="train.py", parity=True, unprotected=True)) is None
    for method, left in (("landlock", None), ("overlay", "overlay")):
        monkeypatch.setattr("rig.sandbox.find", lambda method=method: method)
        assert find_protection(Request(name="train.py", parity=True)) == method
        assert find_protection(Request(name="train.py", parity=True, unprotected=True)) == left


def test_a_temporary_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(CannotStart, match="TMPDIR"):
        find_protection(Request(name="train.py", parity=True, unprotected=True))


def test_a_failure_of_the_comparison_gives_no_verdict_and_lets_the_job_run(monkeypatch):
    monkeypatch.setattr(ExtraRuns, "record", lambda _: 1 / 0)
    request = Request(name="train.py", parity=True)
    assert "ZeroDivisionError" in compare(request, 2, None, request.plan()).no_verdict


def test_a_script_gets_its_own_module_although_another_of_that_name_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "colorsys", import_module("colorsys"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "colorsys.py").touch()
    extra_run._put_first_on_path(tmp_path)
    assert Path(import_module("colorsys").__file__).parent == tmp_path


@pytest.mark.parametrize(
    ("ranks", "arguments", "status", "code"),
    [
        (2, "by-hand", 0, None),
        (2, "by-hand summed", 1, "parity.one-rank-differs"),
        (2, "direct sliced summed", 1, "parity.one-rank-differs"),
        (None, "alone", 0, None),
        (None, "alone asks", 3, "run.not-checked"),
    ],
)
def test_rig_check_on_a_script_without_an_optimizer_a_module_call_or_ranks(ranks, arguments, status, code):
    flags = ["--nproc-per-node", str(ranks)] if ranks else []
    outcome = score.watch(SCRIPTS / "unusual.py", flags, *arguments.split(), command="check")
    assert (outcome.status, next((each.code for each in outcome.findings), None)) == (status, code)
