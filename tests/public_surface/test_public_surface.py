"""Everything in `promises` still works. Only public names are imported, so the package may be rearranged freely."""

import inspect
import json
import re
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml

from tests.public_surface import promises

WORKLOAD_SIGNATURES = {f"rig.workloads.{target}": promised for target, promised in promises.WORKLOADS.values()}


@pytest.fixture
def rig(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, and gives its exit code and output."""
    monkeypatch.chdir(tmp_path)

    def rig(*arguments):
        status = resolve_name("rig.cli.main:main")(list(arguments))
        return status, "".join(capsys.readouterr())

    return rig


def missing(words, present):
    return [word for word in words.split() if word not in present]


def alternatives(text):
    return [" ".join(each.split()) for each in text.split("|")]


def breaks(function, promised):
    """The parameters by which a call that fits the promised signature would fail, or mean something else."""
    old, new = (inspect.signature(each).parameters for each in (eval(f"lambda {promised}: None"), function))
    for position, was in enumerate(old.values()):
        if was.kind is was.VAR_KEYWORD:
            kept = any(each.kind is each.VAR_KEYWORD for each in new.values())
        elif kept := was.name in new:
            now = new[was.name]
            in_place = was.kind is was.KEYWORD_ONLY or list(new).index(was.name) == position
            default = tuple(now.default) if isinstance(now.default, list) else now.default
            same_default = was.default in (was.empty, default)
            kept = in_place and now.kind in (was.kind, was.POSITIONAL_OR_KEYWORD) and same_default
        if not kept:
            yield was.name
    for added in (each for each in new.values() if each.name not in old):
        if added.default is added.empty and added.kind not in (added.VAR_KEYWORD, added.VAR_POSITIONAL):
            yield added.name


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, c=2, d=3, **more: None, []),
        (lambda a, *, c=2, **keys: None, ["b"]),
        (lambda a, b=0, *, c=2, **keys: None, ["b"]),
        (lambda a, c=2, b=1, **keys: None, ["b"]),
        (lambda *, a, b=1, c=2, **keys: None, ["a", "b"]),
        (lambda a, b=1, *, c=2, d: None, ["keys", "d"]),
    ],
)
def test_a_changed_signature_is_noticed(function, broken):
    assert list(breaks(function, "a, b=1, *, c=2, **keys")) == broken


@pytest.mark.parametrize("name", promises.SIGNATURES | WORKLOAD_SIGNATURES)
def test_signature(name):
    assert list(breaks(resolve_name(name), (promises.SIGNATURES | WORKLOAD_SIGNATURES)[name])) == []


def test_names_and_exceptions():
    assert missing(promises.PUBLIC, resolve_name("rig:__all__")) == []
    assert [name for name, base in promises.BASES.items() if not issubclass(resolve_name(name), base)] == []
    assert resolve_name("rig:Workload").__abstractmethods__ <= {"model", "optimizers", "batch", "loss"}


@pytest.mark.parametrize("name", promises.ATTRIBUTES)
def test_attributes(name):
    kind = resolve_name(name)
    fields = [field for base in kind.__mro__ for field in inspect.get_annotations(base)]
    assert missing(promises.ATTRIBUTES[name], [*dir(kind), *fields]) == []


def test_built_in_workloads_and_scenarios(rig):
    assert [name for name in promises.WORKLOADS if rig(f"workload={name}", "--cfg", "job")[0]] == []
    assert missing(promises.SCENARIOS, re.findall(r"^\w+", rig("list")[1], re.MULTILINE)) == []


@pytest.mark.slow
def test_entry_points(command):
    assert "rig.cli.main:main" in [each.value for each in entry_points(group="console_scripts", name="rig")]
    assert "rig.testing.plugin" in [each.value for each in entry_points(group="pytest11", name="rig")]
    assert command("--version").returncode == 0


@pytest.mark.parametrize("name", promises.FLAGS)
def test_flags(rig, name):
    start = [*name.split(), "--help"]
    assert f"rig {name}" in rig("--help")[1]
    assert rig(*start, "--no-such-flag")[0] == 2
    assert [flag for flag in alternatives(promises.FLAGS[name]) if rig(*start, *flag.split())[0]] == []


def test_defaults(rig):
    config = yaml.safe_load(rig("--cfg", "job")[1])
    for promised, found in ((promises.DEFAULTS, config), (promises.SLURM_DEFAULTS, config["slurm"])):
        assert {key: found.get(key, "missing") for key in promised} == promised


def test_overrides(rig):
    given = alternatives(promises.OVERRIDES)
    results = {each: rig("+scenario=dlrm_ddp", *each.split(), "--cfg", "job") for each in given}
    assert {each: said for each, (status, said) in results.items() if status} == {}
    assert rig("strategy=none", "--cfg", "job")[0] == 2


def test_a_scenario_in_utf_16(rig):
    Path("conf/scenario").mkdir(parents=True)
    Path("conf/scenario/wide.yml").write_text("defaults: [dlrm_ddp, _self_]\nsteps: 77\n", encoding="utf-16")
    assert "steps: 77" in rig("-cd", "conf", "+scenario=wide", "-c", "job")[1]


def test_codes_keep_their_severities(rig):
    found = dict(re.findall(r"^(\S+) +(\w+)", rig("explain")[1], re.MULTILINE))
    promised = {
        f"{family}.{name}": severity
        for severity, families in promises.CODES.items()
        for family, names in families.items()
        for name in names.split()
    }
    assert {code: found.get(code) for code in promised} == promised


def test_stored_and_merged_reports(rig):
    run = {"id": "0", "name": "x", "strategy": "ddp", "world_size": 2, "device": "cpu", "dtype": "fp32", "out": "x"}
    for verdict, code in (("pass", 0), ("fail", 1), ("incomplete", 3)):
        (folder := Path("runs", verdict)).mkdir(parents=True)
        report = {"format": 1, "verdict": verdict, "emulated": False, "run": run}
        (folder / "report.json").write_text(json.dumps(report))
        assert rig("report", str(folder))[0] == code
    assert rig("report", "runs", "--to", "merged")[0] == 1
    assert missing("report.json report.html junit.xml", [path.name for path in Path("merged").iterdir()]) == []
    merged = json.loads(Path("merged/report.json").read_text())
    assert missing(promises.MERGED_KEYS, merged) == []
    assert missing(promises.CELL_KEYS, merged["cells"][0]) == []
    assert missing(promises.RUN_KEYS, merged["cells"][0]["run"]) == []


@pytest.mark.slow
def test_the_commands_in_stored_sbatch_files(tmp_path):
    """The cell names a class that does not exist, so `run` is refused before any rank starts."""
    values = "workload:\n  _target_: no_such_module.Model\ndevice: cpu\n"
    cell = {"folder": "0-x", "settings": {}, "scenario": None, "overrides": [], "values": values}
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 1, "id": "0", "cells": [cell]}))
    for action, cells, code in (("clear", ["0"], 0), ("report", [], 3), ("run", ["0"], 2)):
        arguments = [sys.executable, "-m", "rig.launchers.slurm", action, tmp_path, *cells]
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
    assert json.loads((tmp_path / "0-x/report.json").read_text())["refused"]


@pytest.mark.parametrize("name", promises.MARKERS)
def test_marker(pytester, name):
    (options,) = re.findall(rf"@pytest\.mark\.{name}\((.*?)\):", pytester.runpytest("--markers").stdout.str())
    assert missing(promises.MARKER_OPTIONS, options.split(", ")) == []
    pytester.makepyfile(f"""
        import pytest

        @pytest.mark.{name}(world_size=[2, 4], device=["cpu", "virtual"], backend=["gloo"], checks=True, timeout=5)
        def test_it(rank, world_size, device): pass
        """)
    assert pytester.runpytest("--collect-only", "-q", "--strict-markers").stdout.str().count("::test_it[") == 4


def test_fixtures_and_ini_options(pytester):
    listed = pytester.runpytest("--fixtures", "--collect-only").stdout.str()
    assert missing(promises.FIXTURES, re.findall(r"^\w+", listed, re.MULTILINE)) == []
    assert missing(promises.INI_OPTIONS, pytester.runpytest("--help").stdout.str().split()) == []
