"""Whatever has happened to a run's or a sweep's files, `rig report` gives a clear answer and runs nothing from them."""

import contextlib
import io
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.checks import judge
from rig.cli.main import main
from rig.launch import verdicts
from rig.store import loading
from rig.store.folder import RunFolder
from rig.store.lines import block
from rig.store.run import StoredRun, load_plan
from tests.toys import Toy

SAMPLES = Path(__file__).parents[1] / "samples"
PASSED, WAITING = "0-spmm_single-steps=2", "1-spmm_single-steps=100000000"
FILES = [
    "run/report.json",
    "run/run.json",
    "run/attempt-0/rank-1/ending.json",
    "sweep/sweep.json",
    "sweep/slurm/jobs.json",
    f"sweep/{WAITING}/report.json",
]
EDGES = [None, True, 0, -1, 2**31, 2**63, -(10**30), 1e308, 0.5, "", ".", "..", "/", "\0", "x" * 5000, "{a: [", "? [a]"]
VALUES = st.recursive(
    st.sampled_from(EDGES) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(autouse=True, scope="module")
def _without_slurm():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")
        yield


def copied(name, home):
    """A copy of the sample in which `rig report` has to read this file: its folder, and the file."""
    kind, _, rest = name.partition("/")
    folder = Path(shutil.copytree(SAMPLES / f"{kind}-format-1", Path(home, kind)))
    if kind == "run" and rest != "report.json":
        (folder / "report.json").unlink()
    if rest == "sweep.json":
        shutil.rmtree(folder / WAITING)
    return folder, folder / rest


def report(folder):
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        code = main(["report", str(folder)])
    assert "Traceback" not in said.getvalue(), said.getvalue()
    assert "\0" not in said.getvalue()
    return code, said.getvalue()


def places(node):
    """Each (container, key), with only the start of a long list."""
    keys = node if isinstance(node, dict) else range(min(len(node), 2)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def require_no_pass(folder):
    """The run has a fault, and the sweep a cell that never ran."""
    code, said = report(folder)
    assert not said.startswith("PASS"), said
    assert code or folder.name == "run", said  # its fault is an expected one


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=40)
@given(data=st.data())
def test_any_value_in_any_place(name, data):
    with tempfile.TemporaryDirectory() as home:
        folder, path = copied(name, home)
        content = json.loads(path.read_bytes())
        found = list(places(content))
        node, key = found[data.draw(st.integers(0, len(found) - 1))]
        node[key] = data.draw(VALUES)
        if isinstance(node, dict) and data.draw(st.booleans()):
            del node[key]
        path.write_text(json.dumps(content))
        require_no_pass(folder)


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=25)
@given(random=st.randoms(use_true_random=False), insert=st.binary(max_size=2) | st.just(b"[" * 100_000))
def test_any_bytes_in_any_place(name, random, insert):
    with tempfile.TemporaryDirectory() as home:
        folder, path = copied(name, home)
        content = path.read_bytes()
        at = random.randrange(len(content))
        path.write_bytes(content[:at] + insert + content[at + random.choice([0, 1, 8, len(content)]) :])
        require_no_pass(folder)


@pytest.mark.parametrize("name", [*FILES, "sweep/report.json"])
def test_a_newer_format_is_refused_by_name_and_kept(name, tmp_path):
    folder, path = copied(name, tmp_path)
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format": 2}))
    code, said = report(folder)
    assert (code != 0, f"{path} is " in said, "of format 2" in said, path.read_text()) == (True, True, True, newer)


JOURNAL = "run/attempt-0/rank-1/journal.jsonl"


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_its_limit_is_refused_by_name(name, tmp_path):
    folder, path = copied(name, tmp_path)
    if WAITING in name:
        shutil.rmtree(folder / "slurm")  # or the reason that Slurm gave is shown instead
    os.truncate(path, loading.MAX_REPORT_BYTES + 1)  # a hole, which takes no room
    code, said = report(folder)
    limit = "16 GiB" if path.name in ("report.json", "sweep.json") else "256 MiB"
    assert (code != 0, f"{path} is not " in said, f"the limit is {limit}" in said) == (True, True, True), said


@pytest.mark.parametrize(
    ("name", "ending", "cause"),
    [
        ("run/report.json", b"\0", "bytes are not one JSON object"),
        ("run/report.json", b"}", "does not fit into the memory"),
        (JOURNAL, b"\n", "longer than 512 MiB"),
    ],
)
@pytest.mark.slow
def test_a_file_larger_than_memory_is_refused_by_name(name, ending, cause, tmp_path):
    folder, path = copied(name, tmp_path)
    os.truncate(path, 3 << 30)
    with path.open("ab") as file:
        file.write(ending)
    done = subprocess.run(
        [sys.executable, "-m", "rig", "report", folder],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
        capture_output=True,
        text=True,
    )
    said = done.stdout + done.stderr
    assert (done.returncode != 0, str(path) in said, cause in said, "Traceback" in said) == (True, True, True, False)


@pytest.mark.parametrize("name", ["run/report.json", JOURNAL])
def test_a_large_file_within_the_limits_is_read_whole(name, tmp_path):
    folder, path = copied(name, tmp_path)
    before = verdicts.current(RunFolder(folder))
    path.write_bytes(path.read_bytes().replace(b'"step":', b'"step":' + b" " * (17 << 20), 1))
    assert verdicts.current(RunFolder(folder)) == before


def test_lines_of_any_length_come_out_as_written(tmp_path):
    lines = [b"x" * ((1 << 16) * blocks + more) + b"\n" for blocks in (0, 1, 2) for more in (-2, -1, 0, 1)] + [b"torn"]
    (tmp_path / "journal").write_bytes(b"".join(lines))
    found = []
    while more := block(tmp_path / "journal", sum(map(len, found))):
        found += more
    assert found == lines


def test_a_pipe_is_not_waited_for(tmp_path):
    folder, path = copied("run/report.json", tmp_path)
    path.unlink()
    os.mkfifo(path)
    assert report(folder) == (2, f"rig: {path} is not a report: it is not a regular file.\n")


def test_deep_json_is_refused_for_its_depth(tmp_path):
    folder, path = copied("run/report.json", tmp_path)
    path.write_text('{"x": ' + "[" * 200_000)
    assert f"{path} is not a report: it is nested deeper than" in report(folder)[1]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("x: " + "[" * 200_000, "nested more than 40 levels"),  # libyaml's loader would overflow the stack
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "aliases repeat"),
    ],
    ids=["nesting", "aliases"],
)
def test_a_manifests_yaml_has_the_limits_of_a_scenario(values, cause, tmp_path):
    folder, path = copied("sweep/sweep.json", tmp_path)
    manifest = json.loads(path.read_text())
    manifest["cells"][1]["values"] += values
    path.write_text(json.dumps(manifest))
    code, said = report(folder)
    assert (code, str(path) in said, cause in said) == (2, True, True)


def test_a_sweep_does_not_run_a_newer_releases_cell_again(tmp_path, capsys):
    sweep = ["-m", "+scenario=spmm_dp", "launcher=slurm", "slurm.dry_run=true", "slurm.setup=:", f"out={tmp_path}"]
    assert main(sweep) == 0
    (tmp_path / "0-spmm_dp").mkdir()
    (tmp_path / "0-spmm_dp/report.json").write_text('{"format": 2}')
    assert (main(sweep), "a report of format 2" in capsys.readouterr().err) == (2, True)


def test_two_cells_cannot_share_one_pass(tmp_path):
    folder, path = copied("sweep/sweep.json", tmp_path)
    path.write_text(path.read_text().replace(WAITING, PASSED))
    assert report(folder)[0] == 2


class Marker:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_nothing_in_a_folder_is_unpickled(kind, tmp_path):
    sample, marker = SAMPLES / f"{kind}-format-1", tmp_path / "unpickled"
    pickled = pickle.dumps(Marker(marker))
    for number, path in enumerate(path for path in sample.rglob("*") if path.is_file()):
        folder = shutil.copytree(sample, tmp_path / str(number))
        (folder / "report.json").unlink()
        (folder / path.relative_to(sample)).write_bytes(pickled)
        report(folder)
    assert not marker.exists()
    pickle.loads(pickled)
    assert marker.exists()


def test_a_manifests_yaml_builds_no_object(tmp_path):
    folder, path = copied("sweep/sweep.json", tmp_path)
    manifest = json.loads(path.read_text())
    manifest["cells"][1]["values"] += f"description: !!python/object/apply:os.mkdir ['{tmp_path}/built']\n"
    path.write_text(json.dumps(manifest))
    assert (report(folder)[0], (tmp_path / "built").exists()) == (2, False)


def test_a_run_leaves_only_text_so_it_has_nothing_to_unpickle(run, tmp_path):
    assert run(Toy(), resume=2, out=tmp_path / "out").verdict == "pass"
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".jsonl", ".yaml", ".log", ".txt"}
    assert all(path.read_text("utf-8").replace("\n", "").isprintable() for path in files)


def test_more_journals_than_the_soft_limit_of_open_files(tmp_path):
    folder = RunFolder(copied("run/run.json", tmp_path)[0])
    plan, first = load_plan(folder), folder.rank(0, 0)
    plan.ranks = plan.world_size = 150
    for rank in range(3, plan.ranks):
        shutil.copytree(first.path, folder.rank(0, rank).path)
        folder.rank(0, rank).journal.write_text(first.journal.read_text().replace('"rank":0', f'"rank":{rank}', 1))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (120, limits[1]))
    try:
        assert judge.judge(StoredRun(folder, plan)).checks["run"].compared == plan.ranks
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_text_in_another_encoding(tmp_path):
    folder = RunFolder(copied("run/run.json", tmp_path)[0])
    plan = load_plan(folder)
    plan.command = "café caf\udce9"
    verdicts.store(folder, judge.judge(StoredRun(folder, plan)))
    assert verdicts.stored(folder).run.command == "café caf?"
    assert report(tmp_path / "caf\udce9")[1].startswith("rig: out: the path")
