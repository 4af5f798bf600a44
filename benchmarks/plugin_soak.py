"""Many distributed tests in a row, alone and under `-n 2`: `python -m benchmarks.plugin_soak [TESTS]`.

It fails unless every test passes and no process outlives pytest.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.plugin import BODY, WITH_PLUGIN, under_pytest
from rig.launch import process_tree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", type=int, nargs="?", default=500)
    tests = parser.parse_args().tests
    process_tree.adopt_orphans()  # whatever pytest leaves behind becomes a child of this process
    for flags in ((), ("-n", "2")):
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "body.py").write_text(BODY)
            seconds, _ = under_pytest(WITH_PLUGIN, tests, Path(scratch), *flags, device="auto")
        left = psutil.Process().children(recursive=True)
        print(f"{' '.join(('pytest', *flags))}: {tests} passed in {seconds:.0f} s; processes left: {len(left)}")
        if left:
            sys.exit(f"Left behind: {left}")


if __name__ == "__main__":
    main()
