import os
import time
import warnings

import pytest


def need(present, reason):
    if present:
        return
    if os.environ.get("RIG_TEST_REQUIRE"):
        pytest.fail(reason)
    warnings.warn(f"tests are skipped: {reason}", stacklevel=2)  # pytest shows no reason for a skip by default
    pytest.skip(reason)


def wait_until(condition, seconds=150, pause=0.2):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)
