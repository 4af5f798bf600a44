"""`--max-steps` waits for a thread that saves, and not for one that is idle."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig.rank.script.step_limit import _is_idle
from tests.clusters.needs import wait_until


def frame_in(thread, function):
    wait_until(lambda: sys._current_frames()[thread].f_code.co_name == function, 10)
    return sys._current_frames()[thread]


def test_a_thread_in_a_native_function_works_until_it_returns():
    read, write = os.pipe()
    with ThreadPoolExecutor(1) as pool, os.fdopen(read), os.fdopen(write, "w") as pipe:
        thread = pool.submit(threading.get_ident).result()
        done = pool.submit(os.read, read, 1)
        works = not _is_idle(frame_in(thread, "run"))
        pipe.close()
        done.result()
        assert (works, _is_idle(frame_in(thread, "_worker"))) == (True, True)


@pytest.mark.slow
def test_a_thread_that_waits_for_a_command_works():
    read, write = os.pipe()
    with ThreadPoolExecutor(1) as pool, os.fdopen(read), os.fdopen(write, "w"):
        thread = pool.submit(threading.get_ident).result()
        pool.submit(subprocess.run, "cat", stdin=read, capture_output=True)
        assert not _is_idle(frame_in(thread, "select"))
