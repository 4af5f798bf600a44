"""Whatever a journal holds, it gets a report, and one with a lost or corrupt line never passes."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.checks.judge import judge
from rig.store.folder import RunFolder, encode
from rig.store.run import StoredRun
from tests.checks.stored import ddp, dp

SAMPLES = sorted(path.parent for path in (Path(__file__).parents[1] / "samples").glob("*/run.json"))
ODD = [None, True, 0, -1, 1, 7, 2**62, 10**30, 1e308, -1e308, 0.5, "", "x", "#", [], [0], [None], [1e308] * 5, {}]


def copy_of(sample, path):
    return StoredRun.open(RunFolder(shutil.copytree(sample, path / "run")))


def slots(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from slots(value[key])


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_any_edit_gets_a_report(sample, tmp_path):
    run = copy_of(sample, tmp_path)
    whole = {path: path.read_bytes().splitlines() for path in sorted(run.folder.path.rglob("journal.jsonl"))}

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
        report = judge(run)
        assert json.loads(encode(report))["format"] == report.format
        assert report.run.name in str(report)
        if any(b"\n#" in b"\n" + rank.journal.read_bytes() for rank in run.ranks()):
            assert report.verdict != "pass"

    check()


HEALTHY = {
    "a scenario": lambda path: copy_of(SAMPLES[0].with_name("run-format-1-passed"), path),
    "a script": lambda path: copy_of(SAMPLES[0].with_name("run-format-1-watched-passed"), path),
    "DataParallel": lambda path: dp(steps=2).store(path),
    "three ranks": lambda path: ddp(ranks=3, steps=2).store(path),
}
DAMAGE = {  # each takes a line and the lines after it, and returns what is left of them
    "lost": lambda line, rest: rest,
    "repeated": lambda line, rest: line + line + rest,
    "overwritten with zeros": lambda line, rest: bytes(len(line) - 1) + b"\n" + rest,
    "cut in half": lambda line, rest: line[: len(line) // 2] + b"\n" + rest,
    "joined to the next": lambda line, rest: line[:-2] + rest,
    "lost with all later lines": lambda line, rest: b"",
    "cut short at the end of the file": lambda line, rest: line[: len(line) // 2],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("healthy", HEALTHY)
def test_a_journal_with_a_damaged_line_never_passes(healthy, damage, tmp_path):
    run = HEALTHY[healthy](tmp_path)
    assert judge(run).verdict == "pass"
    journal = run.ranks()[-1].journal
    lines = journal.read_bytes().splitlines(keepends=True)
    for at, line in enumerate(lines):
        journal.write_bytes(b"".join(lines[:at]) + DAMAGE[damage](line, b"".join(lines[at + 1 :])))
        report = judge(run)
        assert report.verdict != "pass", line
        assert "run.evidence-missing" in {each.code for each in report.findings}, line
        if damage not in ("lost", "repeated"):  # those show only at the journal's end, after the checks have read on
            assert report.verdict == "incomplete", line
