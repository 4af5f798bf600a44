import itertools
import os
import subprocess
import sys

import pytest
from hypothesis import settings

import rig

pytest_plugins = ["pytester", "tests.slow"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def run(tmp_path):
    """`rig.run`, with a fresh `out` and few steps."""
    numbers = itertools.count()

    def run(workload=None, **keys):
        return rig.run(workload, **{"out": tmp_path / f"run-{next(numbers)}", "steps": 4, **keys})

    return run


@pytest.fixture
def command(tmp_path):
    """Runs `python -m rig ARGUMENTS` in `tmp_path`."""

    def command(*arguments, **environment):
        return subprocess.run(
            [sys.executable, "-m", "rig", *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            check=False,
        )

    return command
