"""The exit code and the imports, as the shell that starts the rig sees them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rig.errors import UsageError

SWEEP = Path(__file__).parents[1] / "samples/sweep-format-1"


def test_commands_that_need_no_tensor_import_no_torch():
    code = """
import sys
from rig.cli.main import main
for line in ["--help", "--version", "list", "explain run.crash", "+scenario=spmm_dp --cfg job", "world_size=0"]:
    print("exit", main(line.split()), "torch" in sys.modules)
"""
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert [line for line in out.splitlines() if line.endswith(("True", "False"))] == [
        *["exit 0 False"] * 5,
        "exit 2 False",
    ]


@pytest.mark.parametrize(("arguments", "code"), [(["list"], 0), (["report", SWEEP, "--to", "."], 3)])
def test_a_closed_pipe_does_not_change_the_exit_code(tmp_path, arguments, code):
    """For a run, see test_a_stopped_launcher_takes_its_ranks_with_it."""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        result = subprocess.run(
            [sys.executable, "-m", "rig", *arguments], stdout=closed, stderr=subprocess.PIPE, cwd=tmp_path
        )
    assert (result.returncode, result.stderr) == (code, b"")


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [
        (UsageError("too few GPUs"), 2, "rig: too few GPUs\n"),
        (KeyboardInterrupt(), 3, "interrupted"),
        (RuntimeError("a bug"), 3, "RuntimeError: a bug"),
        (SystemExit(0), 3, "no verdict"),
    ],
)
def test_a_launch_that_raises_is_never_a_verdict(command, monkeypatch, error, code, words):
    def launch(*arguments, **options):
        raise error

    monkeypatch.setattr("rig.search.local.run", launch)
    result = command("workload._target_=mine.Model")
    assert (result.code, result.out) == (code, "")
    assert words in result.err
