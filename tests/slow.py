"""Marks the tests that start ranks or Python processes as `slow`, and fails an unmarked test that starts one.

`make test-quick` runs all other tests.
"""

import functools
import multiprocessing.util
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# A test is slow if it uses one of these fixtures, has one of these marks, or is in one of these files or folders.
FIXTURES = {"run", "pytester"}
MARKS = {"distributed", "rig_distributed", "browser", "slurm", "gpu"}
PATHS = [
    *("clusters", "launch", "watch", "cli/test_process.py", "replay/test_sensitivity.py", "test_packaging.py"),
    *("hooks/test_backends.py", "hooks/test_compiled.py", "hooks/test_subclasses.py", "hooks/test_torchrec.py"),
    *("workloads/test_guards.py", "workloads/test_scenarios.py", "workloads/test_strategies.py"),
]

_PYTHON = re.compile(r"(^|/)(python[\d.]*t?|torchrun|pytest|rig)$")
_started = []  # what the running test has started


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    paths = {TESTS / path for path in PATHS}
    for item in items:
        if (
            FIXTURES.intersection(getattr(item, "fixturenames", ()))
            or any(mark.name in MARKS for mark in item.iter_markers())
            or paths.intersection([item.path, item.path.parent])
        ):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from _guard(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _guard(item))


def _guard(item):
    _started.clear()
    result = yield
    if _started and not item.get_closest_marker("slow"):
        pytest.fail(f"This test starts {_started[0]}. Mark it with @pytest.mark.slow.", pytrace=False)
    return result


def _record(owner, name, what, condition=lambda *args, **kwargs: True):
    """An audit hook would see the same calls, but it also runs at every `id()`, which doubles the tests' time."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def recording(*args, **kwargs):
        if condition(*args, **kwargs):
            _started.append(what)
        return original(*args, **kwargs)

    setattr(owner, name, recording)


def _runs_python(process, args, *_, **__):
    return _PYTHON.search(os.fsdecode(args if isinstance(args, str | bytes | os.PathLike) else args[0]))


def _rig_makes_a_ranks_folder(path, *_, **__):
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return path.name == "rank-0" and any(name.startswith("rig.") for name in modules)


os.register_at_fork(after_in_parent=lambda: _started.append("a forked process"))
_record(subprocess.Popen, "__init__", "a Python process", _runs_python)
_record(multiprocessing.util, "spawnv_passfds", "a Python process")
# A fork server that is already running starts a rank without any new child of this process.
_record(Path, "mkdir", "a rank", _rig_makes_a_ranks_folder)
