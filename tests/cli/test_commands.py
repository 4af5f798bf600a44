import re
import shlex
from pathlib import Path

import pytest
import yaml

from rig.config.compose import scenarios
from rig.config.schema import KEYS
from rig.report.codes import CODES

MANUAL = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")


def test_help_names_every_key(command):
    result = command("steps=3", "--help")
    assert result.code == 0
    assert [key for key in KEYS if f"\n  {key}: " not in result.out] == []


@pytest.mark.parametrize("name", ["list", "explain", "report"])
def test_each_subcommand_has_help(command, name):
    assert command(name, "-h").out.startswith(f"usage: rig {name}")


def test_version(command):
    assert re.fullmatch(r"rig \d+\.\d+\S*\n", command("--version").out)


def test_list_shows_built_in_and_own_scenarios(command, tmp_path):
    (tmp_path / "scenario").mkdir()
    (tmp_path / "scenario/mine.yml").write_text("description: |\n  My [bold]own\n  model\n")
    result = command("list", "--config-dir", tmp_path)
    assert result.code == 0
    assert dict(line.split(maxsplit=1) for line in result.out.splitlines()) == scenarios() | {
        "mine": "My [bold]own model"
    }


def test_explain_lists_the_codes(command):
    assert [line.split() for line in command("explain").out.splitlines()] == [
        [code.name, code.severity] for code in CODES.values()
    ]


def test_explain_gives_each_cause_and_fix(command):
    for code in CODES.values():
        expected = f"{code.severity} {code.name} cause: {code.cause} fix: {code.fix}"
        expected += " The rig reports its findings as errors." * code.raised
        assert command("explain", code.name).out.split() == expected.split()


def test_flags_mix_with_overrides(command, tmp_path):
    result = command("steps=3", "-c", "job", "+scenario=spmm_dp", "--strict", "-cd", tmp_path, "out=here", "steps=4")
    shown = yaml.safe_load(result.out)
    assert tuple(shown) == KEYS
    assert (shown["steps"], shown["strict"], shown["strategy"], shown["out"]) == (4, True, "dp", "here")


@pytest.mark.parametrize(
    ("flags", "out"),
    [
        ("--package workload", "# @package workload\nn: ${steps}\n"),
        ("--package workload --resolve", "# @package workload\nn: 10\n"),
        ("-p workload.n --resolve", "10\n"),
        ("-p strict", "false\n"),
    ],
)
def test_cfg_resolves_and_selects_as_hydra_does(command, flags, out):
    assert command("--cfg=job", "+workload.n=${steps}", *flags.split()).out.replace("'n'", "n") == out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "+scenario=spmm_dp"),
        ("+scenario=spmm_dp world_size=0", "world_size"),
        ("--cfg job world_size=0", "world_size"),
        ("--cfg hydra", "job"),
        ("--cfg job -p step", "Did you mean 'steps'?"),
        ("--resolve", "--cfg job"),
        ("steps=1,2", "add --multirun"),
        ("--multirun steps=1,2 --cfg job", "Drop --multirun"),
        ("report", "one folder"),
        ("report absent", "is not a folder"),
        ("-cn other", "--config-dir"),
        ("--confg-dir x", "Did you mean --config-dir?"),
        ("--config-dir", "expected one argument"),
        ("--world-size=3", "world_size=3"),
        ("lists", "Did you mean 'list'?"),
        ("list spmm", "'spmm'"),
        ("list --config-dir absent", "absent is not a folder"),
        ("explain run.crsh", "Did you mean 'run.crash'?"),
        ("explain crash", "Did you mean 'run.crash'?"),
        ("explain run", "run.crash"),
    ],
)
def test_wrong_usage_is_exit_2_and_one_line(command, arguments, words):
    result = command(*arguments.split())
    assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert words in result.err


def test_the_manual_names_every_key():
    assert [key for key in KEYS if f"\n| `{key}` |" not in MANUAL] == []


def test_the_manuals_commands_are_valid(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in re.findall(r"```yaml\n# (\S+\.yaml)\n(.*?)```", MANUAL, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    lines = re.findall(r"^python -m rig (.*)", MANUAL, re.MULTILINE)
    assert lines
    for line in lines:
        arguments = shlex.split(line, comments=True)
        result = command(*arguments, *([] if arguments[0] == "list" else ["--cfg", "job"]))
        assert result.code == 0, result.err
