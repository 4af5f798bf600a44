"""Reading faulthandler's stacks, whose form depends on the version of Python."""

import pytest

from rig.checks.positions import RankExit

PYTHON = """Fatal Python error: Aborted

Thread 0x00007f56b37ff6c0 [python] (most recent call first):
  File "loader.py", line 46 in read

Thread 0x00007f56b486b780 [python] (most recent call first):
  File "site-packages/torch/distributed/distributed_c10d.py", line 3974 in all_reduce
  File "train.py", line 23 in <module>
"""
NATIVE = """
Current thread's C stack trace (most recent call first):
  Binary file "libc.so.6", at abort+0xd3 [0x7f56b4894472]
"""


@pytest.mark.parametrize("stack", [PYTHON, PYTHON + NATIVE], ids=["3.13", "3.14"])
def test_the_place_is_the_main_threads_own_line(stack):
    assert RankExit(ending=None, stack=stack).place == "train.py:23"
