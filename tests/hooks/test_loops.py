"""Whether an exception leaves the training loop, for each way to write the handler."""

import sys
from contextlib import nullcontext

import pytest

from rig.hooks import loops

SCRIPTS = {
    "try:\n for _ in range(2):\n  here()\nexcept ValueError:\n pass": True,
    "try:\n while here():\n  here()\nexcept:\n pass": True,
    "for _ in range(2):\n with block():\n  here()": True,
    "for _ in range(2):\n try:\n  here()\n finally:\n  block()": True,
    "for _ in range(2):\n try:\n  here()\n except ValueError as error:\n  block()\n  break": True,
    "for _ in range(2):\n try:\n  here()\n except ValueError:\n  block()\n  raise": True,
    "for _ in range(2):\n try:\n  for _ in range(2):\n   here()\n except ValueError:\n  continue": True,
    "for _ in range(2):\n try:\n  here()\n except ValueError:\n  continue": False,
    "for _ in range(2):\n try:\n  with block():\n   here()\n except (KeyError, OSError):\n  block()": False,
    "for _ in range(2):\n try:\n  here()\n except ValueError:\n  if block():\n   break": False,
    "try:\n block()\nexcept ValueError:\n pass\nhere()": None,
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_whether_the_loop_is_left(script):
    stacks = []

    def here():
        frame = sys._getframe(1)
        stacks.append([(frame.f_code, frame.f_lasti)])
        return len(stacks) < 3

    exec(compile(script, "/train.py", "exec"), {"here": here, "block": nullcontext})
    assert loops.is_left(loops.around(stacks[-1]), stacks[-1]) is SCRIPTS[script]
