"""What becomes of the processes that a script starts."""

import os
import signal

import psutil
import pytest

from tests.clusters.needs import wait_until

STARTS = """
import os, subprocess, sys, time
quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
subprocess.Popen(["sh", "-c", "sleep 601; :"], **quiet)
subprocess.run(["sh", "-c", "sleep 602 &"], start_new_session=True, **quiet)
"""
OWN_GROUP = ("-c", "import os, sys; os.setsid(); os.execv(sys.executable, [sys.executable, '-m', *sys.argv[1:]])")


def sleepers(watched):
    return [each for each in watched.survivors() if each.name() == "sleep"]


def test_a_script_that_ends_well_keeps_them_even_without_a_verdict(start, tmp_path):
    (tmp_path / "starts.py").write_text(STARTS)
    watched = start("starts.py")
    watched.process.communicate()
    try:
        assert watched.outcome == (3, [("warning", "run.nothing-compared", None)])
        assert psutil.wait_procs(sleepers(watched), timeout=0.5)[0] == []
        assert len(sleepers(watched)) == 2
    finally:
        for each in sleepers(watched):
            each.kill()


def test_a_script_that_fails_leaves_none(watch, tmp_path):
    (tmp_path / "starts.py").write_text(f"{STARTS}sys.exit(1)")
    watched = watch("starts.py")
    assert (watched.process.returncode, watched.survivors()) == (1, [])


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_rig_leaves_none(kill, start, tmp_path):
    (tmp_path / "starts.py").write_text(f"{STARTS}time.sleep(600)")
    watched = start("starts.py", launcher=OWN_GROUP)
    wait_until(lambda: len(sleepers(watched)) == 2, 60)
    kill(watched.process.pid, signal.SIGKILL)
    assert watched.wait().survivors() == []
