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


@pytest.mark.parametrize(
    ("deed", "headline"),
    [
        ("ctypes.string_at(0)", "Rank 1 was ended by SIGSEGV."),
        ("os._exit(0)", "Rank 1 exited with status 0."),
        ("os.kill(os.getpid(), 15); time.sleep(60)", "Rank 1 was ended by SIGTERM."),
    ],
)
def test_a_death_fails_that_test_alone_with_each_stack(session, deed, headline):
    reports = session(f"""
        import ctypes
        pytestmark = pytest.mark.distributed(device="cpu")

        def culprit(): {deed}
        def bystander(): dist.barrier()
        def test_dies(rank): dist.barrier(); culprit() if rank else bystander()
        def test_next(): dist.barrier()
        """)
    text = reports["test_dies"].longreprtext
    assert text.startswith(headline)
    assert "in culprit" in text
    assert "Connection" not in text
    assert "in bystander" in text or "in barrier" in text  # on a busy machine it may still be in the first
    assert reports["test_next"].passed


def test_a_peer_that_never_notices_is_stopped(session):
    (report,) = session("""
        @pytest.mark.distributed(device="cpu")
        def test_it(rank): dist.barrier(); sys.exit(3) if rank else time.sleep(600)
        """).values()
    assert "SystemExit: 3" in report.longreprtext
    assert "rank 0: stopped here" in dict(report.sections)["Ranks"]


@pytest.mark.parametrize("limit", ["timeout(2)", "timeout(2, method='thread')", "distributed(timeout=2)"])
def test_a_hang_fails_that_test_alone_with_each_stack(session, limit):
    reports = session(f"""
        pytestmark = pytest.mark.distributed(device="cpu")

        def culprit(): time.sleep(600)
        @pytest.mark.{limit}
        def test_hangs(rank): culprit() if rank else dist.barrier()
        def test_next(): dist.barrier()
        """)
    text = reports["test_hangs"].longreprtext
    assert text.startswith("Timeout: ranks 0, 1 still ran after 2 s.")
    assert text.index("rank 0:") < text.index("in barrier") < text.index("rank 1:") < text.index("in culprit")
    assert reports["test_next"].passed


def test_a_collective_that_a_rank_never_enters_is_no_hang(session):
    (report,) = session("""
        @pytest.mark.distributed(device="cpu")
        def test_it(rank): rank and dist.barrier()
        """).values()
    assert report.failed
    assert "rank 0: finished the test" in dict(report.sections)["Ranks"]


def test_ctrl_c_leaves_no_process(pytester, write):
    write("""
        import subprocess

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
