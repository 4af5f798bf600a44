"""Python imports this as it starts, so the script itself runs just as `python train.py` runs it."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this file hides
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        _start_watching(here)


def _start_watching(here: str) -> None:
    sys.path.append(os.path.normpath(f"{here}/../../../.."))  # the rig may be run from a checkout
    try:
        from rig.rank.script import boot
    except (ImportError, SyntaxError):  # the script has started another Python, which lacks what the rig needs
        return
    finally:
        sys.path.pop()
    boot.start()


_start()
