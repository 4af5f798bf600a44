"""A test that starts a rank or a Python process must be marked `slow`."""

import sys

TESTS = """
import multiprocessing, os, subprocess, sys
import pytest, rig

def test_python():
    subprocess.run([sys.executable, "-c", ""])

def test_fork():
    os.fork() or os._exit(0)

def test_spawn():
    multiprocessing.get_context("spawn").Process().start()

def test_another_program():
    subprocess.run(["true"])

@pytest.mark.slow
def test_marked(tmp_path):
    rig.run(scenario="spmm_single", steps=1, out=tmp_path)

def test_with_a_warm_fork_server(tmp_path):
    test_marked(tmp_path)
"""


def test_an_unmarked_test_that_starts_a_process_fails(pytester, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    pytester.makepyfile(TESTS)
    result = pytester.run(sys.executable, "-m", "pytest", "-p", "tests.slow", "-o", "markers=slow", "-rp")
    result.assert_outcomes(passed=2, failed=4)
    result.stdout.fnmatch_lines(["*This test starts*Mark it with @pytest.mark.slow.*"] * 4)
    result.stdout.fnmatch_lines(["PASSED *test_another_program", "PASSED *test_marked"])
