"""A watched script runs as it would unwatched."""

import subprocess
import sys

import pytest
import torch

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
SELF_PORTRAIT = """
import os, sys
print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, "torch" in sys.modules, os.getcwd())
print(getattr(sys.modules["sitecustomize"], "OWN", None))
"""


@pytest.mark.parametrize("target", [["show.py"], ["-m", "package.show"], ["package"]])
def test_it_sees_what_python_would_show_it(target, watch, tmp_path):
    for folder in ("package", "site"):
        (tmp_path / folder).mkdir()
    for path in ("show.py", "package/show.py", "package/__main__.py"):
        (tmp_path / path).write_text(SELF_PORTRAIT)
    (tmp_path / "site/sitecustomize.py").write_text("OWN = 'the user has one too'")
    arguments, variables = [*target, "--out", "a b", "--", "--timeout=x"], {"PYTHONPATH": str(tmp_path / "site")}
    plain = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)
    watched = watch(*("--module" if word == "-m" else word for word in arguments), **variables)
    assert watched.stdout == plain.stdout
    assert "the user has one too" in plain.stdout
    assert watched.outcome == (3, [("warning", "run.nothing-compared", None)])


def test_it_keeps_the_descriptors_that_it_was_given(tmp_path):
    (tmp_path / "reads.py").write_text("import sys; print(open(sys.argv[1]).read())")
    line = f"{sys.executable} -m rig watch reads.py <(echo piped)"
    assert subprocess.run(["bash", "-c", line], cwd=tmp_path, capture_output=True, text=True).stdout.strip() == "piped"


def test_a_job_that_it_submits_is_left_alone(watch, tmp_path):
    (tmp_path / "submits.py").write_text(
        "import os, subprocess, sys\n"
        "shows = [sys.executable, '-c', 'import sys; print(hasattr(sys.exit, \"__code__\"))']\n"
        "for job in {}, {'SLURM_JOB_ID': 'another'}: subprocess.run(shows, env=os.environ | job)"
    )
    assert watch("submits.py").stdout.split() == ["True", "False"]


def test_its_traceback_has_no_frame_of_the_rigs(watch, tmp_path):
    (tmp_path / "twice.py").write_text(
        "import torch\nx = torch.ones(1, requires_grad=True).exp()\n" + "x.backward()\n" * 2
    )
    plain = subprocess.run([sys.executable, "twice.py"], cwd=tmp_path, capture_output=True, text=True)
    watched = watch("twice.py")
    assert "second time" in plain.stderr
    assert watched.stderr.startswith(plain.stderr)
    assert (watched.outcome, watched.report.findings[0].where) == ((1, [("error", "run.crash", None)]), "twice.py:4")


@pytest.mark.parametrize(
    ("source", "code", "says"),
    [
        ("import nothing_of_the_kind", "run.crash", "ModuleNotFoundError"),
        ("def", "run.crash", "SyntaxError"),
        ("import sys\ntry: {}[1]\nexcept KeyError: sys.exit(5)", "run.crash", "KeyError"),
        ("import sys\nsys.excepthook = print\n1 / 0", "run.crash", "ZeroDivisionError"),
        ("import sys; sys.exit(5)", "run.died", "status 5"),
        ("raise SystemExit(5)", "run.died", "status 5"),
        ("import os; os._exit(5)", "run.died", "status 5"),
        ("import ctypes; ctypes.string_at(0)", "run.died", "SIGSEGV"),
    ],
)
def test_every_way_to_fail_is_a_failure(source, code, says, watch, tmp_path):
    (tmp_path / "fails.py").write_text(source)
    watched = watch("fails.py")
    assert (watched.process.returncode, watched.report.findings[0].code) == (1, code)
    assert says in watched.report.findings[0].message


def test_under_torchrun_it_ends_bit_identical_with_one_verdict(watch, tmp_path):
    training = ["train.py", "--dropout", "0.3", "--out"]
    watched = watch(*training, "watched.pt", launcher=(*TORCHRUN, "-m", "--"))
    # Only its file counts: now and then a thread of gloo's aborts the process as the interpreter exits.
    subprocess.run([sys.executable, *TORCHRUN, "--", *training, "plain.pt"], cwd=tmp_path, check=False)
    torch.testing.assert_close(*(torch.load(tmp_path / name) for name in ("watched.pt", "plain.pt")), rtol=0, atol=0)
    assert (watched.outcome, watched.stderr.count("PASS")) == ((0, []), 1)
    assert (watched.report.run.strategy, watched.report.run.world_size, watched.report.run.steps) == ("ddp", 2, 6)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "needs a script"),
        (["absent.py"], "there is no script absent.py"),
        (["--module", "absent.train"], "no module 'absent.train'"),
        (["--nproc", "2", "train.py"], "unknown flag --nproc"),
        (["--nproc-per-node", "0", "train.py"], "--nproc-per-node must be a whole number from 1 to 64"),
        (["--virtual-gpus", "many", "train.py"], "--virtual-gpus"),
        (["--timeout", "nan", "train.py"], "--timeout must be a number of seconds"),
        (["--silence", "data.same-sample", "train.py"], "Did you mean data.same-samples?"),
        (["--parity-args", "--batch 8", "train.py"], "--parity-args needs --parity"),
        (["--out", "train.py", "train.py"], "not a folder"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, says, watch):
    watched = watch(*arguments)
    assert (watched.process.returncode, watched.out.exists()) == (2, False)
    assert says in watched.stderr
    assert "Traceback" not in watched.stderr
