"""Whatever a journal holds, it gets a report."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.checks import judge
from rig.store.folder import RunFolder, encode
from rig.store.run import StoredRun, load_plan

SAMPLES = sorted((Path(__file__).parents[1] / "samples").glob("*/run.json"))
ODD = [None, True, 0, -1, 1, 7, 2**62, 10**30, 1e308, -1e308, 0.5, "", "x", "#", [], [0], [None], [1e308] * 5, {}]


def slots(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from slots(value[key])


@pytest.mark.parametrize("sample", [path.parent for path in SAMPLES], ids=lambda path: path.name)
def test_any_edit_gets_a_report(sample, tmp_path):
    folder = RunFolder(shutil.copytree(sample, tmp_path / "run"))
    plan = load_plan(folder)
    whole = {path: path.read_bytes().splitlines() for path in sorted(folder.path.rglob("journal.jsonl"))}

    @settings(max_examples=150)
    @given(st.randoms(use_true_random=True))
    def check(random):
        for path, lines in whole.items():
            lines = list(lines)
            for _ in range(random.randrange(4)):
                at, how = random.randrange(len(lines)), random.random()
                if how < 0.15:
                    lines.insert(at, random.choice(lines))
                elif how < 0.3:
                    del lines[at]
                elif how < 0.35:
                    lines[at] = b"#" + random.randbytes(20)
                elif not lines[at].startswith(b"#"):
                    holder, key = random.choice(list(slots(event := json.loads(lines[at]))))
                    alike = [each for each in ODD if type(each) is type(holder[key])]
                    holder[key] = random.choice(alike if alike and how < 0.9 else ODD)
                    lines[at] = json.dumps(event).encode()
            path.write_bytes(b"\n".join(lines) + b"\n")
        report = judge.judge(StoredRun(folder, plan))
        assert json.loads(encode(report))["verdict"] == report.verdict
        assert report.run.name in str(report)

    check()
