"""What a failure shows, and that it stays within its test."""

import signal
import subprocess
import sys
import time

import psutil
import pytest


def test_only_the_first_failing_rank_speaks(pytester, write):
    write("""
        @pytest.mark.distributed(world_size=3, device="cpu")
        def test_it(rank):
            print(f"output of {rank}")
            assert {"rows": rank % 2} == {"rows": 0}
            dist.barrier()
        """)
    result = pytester.runpytest("-rN")
    result.assert_outcomes(failed=1)
    text = result.stdout.str()
    assert (text.count("{'rows': 1} != {'rows': 0}"), text.count("output of 1")) == (1, 1)
    assert "rank 1: failed first" in text
    assert not any(noise in text for noise in ("output of 0", "output of 2", "Connection", "gloo"))


def test_a_death_fails_that_test_alone_with_each_stack(session):
    reports = session("""
        import ctypes
        pytestmark = pytest.mark.distributed(device="cpu")

        def culprit(deed): deed()
        def bystander(): dist.barrier()
        @pytest.mark.parametrize("deed", [
            lambda: ctypes.string_at(0), lambda: os._exit(0), lambda: (os.kill(os.getpid(), 15), time.sleep(60))
        ], ids=range(3))
        def test_dies(rank, deed): dist.barrier(); culprit(deed) if rank else bystander()
        def test_unnoticed(rank): dist.barrier(); sys.exit(3) if rank else time.sleep(600)
        def test_next(): dist.barrier()
        """)
    for number, ending in enumerate(["was ended by SIGSEGV", "exited with status 0", "was ended by SIGTERM"]):
        text = reports[f"test_dies[{number}]"].longreprtext
        assert text.startswith(f"Rank 1 {ending}.")
        assert "in culprit" in text
        assert "Connection" not in text
        assert "in bystander" in text or "in barrier" in text  # on a busy machine it may still be in the first
    assert "SystemExit: 3" in reports["test_unnoticed"].longreprtext
    assert "rank 0: stopped here" in dict(reports["test_unnoticed"].sections)["Ranks"]
    assert reports["test_next"].passed


def test_a_hang_fails_that_test_alone_with_each_stack(session):
    reports = session("""
        pytestmark = pytest.mark.distributed(device="cpu")
        limits = [pytest.mark.timeout(2), pytest.mark.timeout(2, method="thread"), pytest.mark.distributed(timeout=2)]
        limits.append(pytest.mark.timeout(2, func_only=True))

        def culprit(): time.sleep(600)
        @pytest.mark.parametrize("number", [pytest.param(n, marks=limit) for n, limit in enumerate(limits)])
        def test_hangs(rank, number): culprit() if rank else dist.barrier()
        def test_never_entered(rank): rank and dist.barrier()
        def test_next(): dist.barrier()
        """)
    for number in range(4):
        text = reports[f"test_hangs[{number}]"].longreprtext
        assert text.startswith("Timeout: ranks 0, 1 still ran after 2 s.")
        assert text.index("rank 0:") < text.index("in barrier") < text.index("rank 1:") < text.index("in culprit")
    assert reports["test_never_entered"].failed
    assert "rank 0: finished the test" in dict(reports["test_never_entered"].sections)["Ranks"]
    assert reports["test_next"].passed


def test_ctrl_c_leaves_no_process(pytester):
    pytester.makepyfile("""
        import subprocess, time, pytest

        @pytest.mark.distributed(device="cpu")
        def test_it(rank):
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            open(f"began-{rank}", "x").close()
            time.sleep(600)
        """)
    with subprocess.Popen(
        [sys.executable, "-m", "pytest"],
        cwd=pytester.path,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job ignores it
    ) as process:
        while len(list(pytester.path.glob("began-*"))) < 2 and process.poll() is None:
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert len(family) == 6  # the server, the template, two ranks and their children
    assert [each for each in family if each.is_running()] == []
