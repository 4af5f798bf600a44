"""Which code counts as the user's."""

import subprocess
import sys

import pytest

from rig.hooks import frames


@pytest.mark.slow
def test_the_line_that_starts_a_spawned_process_is_not_the_users():
    code = """
import multiprocessing
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(pool.apply(eval, ["__import__('rig.hooks.frames').hooks.frames.owner('<string>')"]))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "python\n"


def test_a_script_given_with_dash_c_is_the_users():
    assert eval("frames.caller()", {"frames": frames}) == "<string>:1"
