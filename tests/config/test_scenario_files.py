from dataclasses import replace

import hydra
import pytest
from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime

from rig.config import limits, sweep
from rig.config.compose import compose, from_keywords, scenarios, to_yaml
from rig.config.schema import Config
from rig.errors import UsageError

TEXT = """\
# @package _global_
defaults:
  - /workload: table
  - _self_
description: Café
strategy: dp
steps: 10
workload:
  lr: 0.001
"""
TABLE = {"_target_": "mine.Table", "rows": 10, "sizes": [1, 2]}


def load(folder, content, name="mine.yaml"):
    (folder / "scenario" / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return compose(["+scenario=mine"], [folder])


VARIANTS = {
    "plain": TEXT,
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "trailing tabs": TEXT.replace("\n", "\t\n"),
    "comment on top": "# Mine\n" + TEXT,
    "no package line": TEXT.partition("\n")[2],
    "document marks": f"---\n{TEXT}---\n",
    "exponent": TEXT.replace("0.001", "1e-3"),
    "leading zero": TEXT.replace("10", "010"),
    "quoted number": TEXT.replace("10", "'10'"),
    "capitals": TEXT.replace("dp", "DP"),
    "no slash": TEXT.replace("/workload", "workload"),
    "no _self_": TEXT.replace("  - _self_\n", ""),
}


@pytest.mark.parametrize("variant", [*VARIANTS, "yml"])
def test_however_a_file_was_saved_it_means_the_same(folder, variant):
    config = load(folder, TEXT, "mine.yml") if variant == "yml" else load(folder, VARIANTS[variant])
    assert config.values() == Config(workload=TABLE | {"lr": 0.001}, strategy="dp", description="Café").values()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT.replace("  lr", "\tlr"), ["line 9", "tab"]),
        (TEXT.replace("strategy: ", "strategy:\xa0"), ["line 6", "no-break space"]),
        ("seed:\xa01\nsteps: 2\n", ["line 1", "no-break space"]),
        (f"```yaml\n{TEXT}```\n", ["line 1", "Markdown"]),
        (TEXT.encode("latin-1"), ["line 5", "UTF-8"]),
        ("steps: 3".encode("utf-16-le"), ["UTF-16"]),
        (TEXT.encode("utf-32"), ["UTF-32", "Save it as UTF-8"]),
        (TEXT + "steps: 4\n", ["line 10", "duplicate key 'steps'"]),
        (TEXT + "  lr: 4\n", ["duplicate key 'lr'"]),
        (TEXT + "---\nseed: 4\n", ["2 YAML documents"]),
        (TEXT + "wrld_size: 4\n", ["Did you mean 'world_size'?"]),
        (TEXT + "hydra: {run: {dir: x}}\n", ["hydra has no effect"]),
        (TEXT + "workload.rows: 4\n", ["dotted"]),
        (TEXT + "seed: ${\n", ["seed"]),
        (TEXT + "silence: [*.weight]\n", ["quotes"]),
        (TEXT.replace("Café", "a: b"), ["line 5", "quotes"]),
        (TEXT.replace("_global_", "_group_"), ["_global_"]),
        (TEXT.replace("table", "tabel"), ["Did you mean 'table'?"]),
        ("steps=3\n", ["key: value"]),
        ("workload: table\n", ["/workload: NAME"]),
        ("scenario: base\n", ["defaults: [NAME, _self_]"]),
        ("defaults: base\n", ["defaults must be a list"]),
        ("defaults: [3]\n", ["defaults"]),
        ("defaults: [bsae]\n", ["Did you mean 'base'?"]),
        ("defaults: [mine]\n", ["includes itself"]),
        ("defaults: [base, {/workload: graph}]\n", ["override"]),
    ],
)
def test_a_bad_file_is_named_with_its_cause(folder, content, words):
    with pytest.raises(UsageError) as caught:
        load(folder, content)
    assert "\n" not in str(caught.value)
    assert [word for word in ["mine.yaml", *words] if word not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("content", "message"),
    [("", r"scenario mine does not set workload\._target_"), ("workload: {target: a.B}", r"workload\.target")],
)
def test_a_scenario_needs_a_target(folder, content, message):
    with pytest.raises(UsageError, match=message):
        load(folder, content)


@pytest.mark.parametrize(
    ("content", "workload"),
    [
        ("defaults: [base, _self_]\nworkload: {dim: 2}", TABLE | {"rows": 20, "dim": 2}),
        ("defaults: [/scenario/base, _self_]", TABLE | {"rows": 20}),
        ("defaults: [{/scenario: base}, _self_]", TABLE | {"rows": 20}),
        ("defaults: [base, _self_]\nworkload: {_target_: a.B, dim: 2}", {"_target_": "a.B", "dim": 2}),
        ("defaults: [base, {override /workload: graph}]", {"_target_": "mine.Graph", "nodes": 5, "rows": 20}),
    ],
)
def test_a_scenario_extends_another(folder, content, workload):
    config = load(folder, content + "\nworld_size: 3")
    assert (config.workload, config.strategy, config.world_size) == (workload, "dp", 3)


def test_a_group_of_the_users_own_overrides_the_scenario(folder):
    (folder / "size").mkdir()
    (folder / "size/big.yaml").write_text("# Large\n# @package _global_\nworld_size: 8\n")
    (folder / "size/bare.yaml").write_text("world_size: 8\n")
    assert compose(["+size=big", "+scenario=base"], [folder]).world_size == 8
    with pytest.raises(UsageError, match="@package _global_"):
        compose(["+size=bare", "+scenario=base"], [folder])


def test_the_users_file_wins_over_a_built_in_one(folder):
    (folder / "scenario/spmm_dp.yaml").write_text("workload: {_target_: a.B}\ndescription: Mine\n")
    (folder / "scenario/._base.yaml").write_bytes(b"\0\5")
    assert compose(["+scenario=spmm_dp"], [folder]).workload == {"_target_": "a.B"}
    assert scenarios([folder]) == scenarios() | {"spmm_dp": "Mine", "base": "The base"}


def test_misplaced_and_ambiguous_files(folder):
    (folder / "loose.yaml").touch()
    (folder / "scenario/base.yml").touch()
    for name, config_dir, message in [
        ("loose", folder, "Move .*loose.yaml into .*scenario"),
        ("base", folder / "scenario", "the folder above"),
        ("base", folder / "absent", "--config-dir .*absent is not a folder"),
        ("base", folder, "both .*base.yaml and base.yml"),
    ]:
        with pytest.raises(UsageError, match=message):
            compose([f"+scenario={name}"], [config_dir])


def test_the_saved_config_is_a_scenario(folder):
    arguments = {"_target_": "a.B", "texts": ["${x}", "\\${x}", "1e-3", "08", ".5e3", "no", "é"], "lr": 1e-7}
    keywords = {"workload": arguments, "dtype": "bf16", "silence": "*:x", "out": "here", "description": "a: b"}
    config = from_keywords(keywords, has_workload=False)
    assert config.workload == arguments
    assert load(folder, to_yaml(config)).values() == replace(config, out=None).values()


def test_the_callers_hydra_is_left_as_it_was(folder, tmp_path):
    (tmp_path / "config.yaml").write_text("theirs: 1\n")
    with hydra.initialize_config_dir(str(tmp_path), job_name="theirs", version_base="1.2"):
        before = GlobalHydra.instance().hydra
        assert compose(["+scenario=base"], [folder]).world_size == 4
        with pytest.raises(UsageError):
            load(folder, "defaults: [absent]")
        assert GlobalHydra.instance().hydra is before
        assert (str(version.getbase()), JobRuntime().get("name")) == ("1.2", "theirs")
        assert hydra.compose("config") == {"theirs": 1}
    compose(["+scenario=base"], [folder])
    assert not GlobalHydra.instance().is_initialized()


def arguments(lines):
    return "workload:\n  _target_: a.B\n" + "".join(f"  {line}\n" for line in lines)


def ninefold(item, first="[1, 1]"):
    """Nine levels, each of nine times the level before."""
    levels = (f"a{n}: &a{n} " + item([f"a{n - 1}"] * 9) for n in range(1, 10))
    return arguments([f"a0: &a0 {first}", *levels])


def nested(depth):
    return "[" * depth + "]" * depth


EXTREMES = {
    "bytes": ("# " + "x" * limits.MAX_BYTES, "larger than 2 MiB"),
    "values": (arguments([f"x: [{'1,' * limits.MAX_VALUES}]"]), "line 3: there are more than 100,000 keys and values"),
    "digits": (arguments([f"x: 0x{'f' * 9000}"]), "line 3: a number has more than 3,000 digits"),
    "lists": (arguments([f"x: {nested(100_000)}"]), "line 3: values are nested more than 40 levels"),
    "one list too many": (arguments([f"x: {nested(39)}"]), "nested more than 40 levels"),
    "behind what libyaml refuses": (arguments(['y: "\\ud800"', f"x: {nested(400)}"]), "nested more than 40 levels"),
    "indentation": (arguments(f"{' ' * n}x:" for n in range(400)), "nested more than 40 levels"),
    "nested aliases": (arguments(["a0: &a0 1", *(f"a{n + 1}: &a{n + 1} [*a{n}]" for n in range(99))]), "40 levels"),
    "aliases": (ninefold(lambda names: f"[*{', *'.join(names)}]"), "aliases repeat more than 20,000 values"),
    "merge keys": (ninefold(lambda names: f"{{<<: [*{', *'.join(names)}]}}", "{a: 1}"), "aliases repeat more than"),
    "aliases of text": (arguments([f"a: &a {'x' * 100_000}", f"b: [{'*a,' * 30}]"]), "more than 2 MiB of text"),
    "alias of itself": (arguments(["a: &a [*a]"]), "line 3: the alias *a is used inside the value that it names"),
    "references in text": (ninefold(lambda names: "${." + "}${.".join(names) + "}", "x"), "1,000 references"),
    "references in lists": (ninefold(lambda names: str([f"${{..{name}}}" for name in names])), "1,000 references"),
    "resolvers": (ninefold(lambda names: "".join(f"${{oc.select:.{name},x}}" for name in names), "x"), "1,000 ref"),
    "references to text": (arguments([f"a: {'x' * 100_000}", f"b: {'${.a}' * 30}"]), "more than 2 MiB of text"),
    "written references": (arguments([f"a: {'${seed}' * 100_000}"]), "1,000 references"),
    "nested references": (arguments([f"a: {'${' * 400}seed{'}' * 400}"]), "nested more than 40 levels"),
    "nesting by references": (arguments([f"a: {nested(30)}", f"b: {'[' * 30}'${{workload.a}}'{']' * 30}"]), "40 lev"),
    "circle": (arguments(["a: ['${..b}']", "b: ['${..a}']"]), "references lead in a circle"),
    "defaults": (f"defaults: [{'base,' * 60}]", "include files more than 100 times"),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_a_file_past_a_limit_is_named_with_that_limit(folder, name):
    content, cause = EXTREMES[name]
    with pytest.raises(UsageError) as caught:
        load(folder, content)
    assert [word for word in ("mine.yaml", cause) if word not in str(caught.value)] == []


@pytest.mark.parametrize("entries", ["f{0}", "f{0}@workload.a, /scenario/f{0}@workload.b"], ids=["chain", "doubling"])
def test_defaults_lists_cannot_multiply_files(folder, entries):
    for number in range(150):
        (folder / f"scenario/f{number}.yaml").write_text(f"defaults: [{entries.format(number + 1)}]")
    with pytest.raises(UsageError, match=r"mine\.yaml: its defaults lists include files more than 100 times"):
        load(folder, "defaults: [f0]")


def test_a_cycle_of_files_is_spelt_out(folder):
    (folder / "workload/table.yaml").write_text("defaults: [/scenario/base]")
    with pytest.raises(UsageError, match=r"base\.yaml -> table\.yaml -> base\.yaml"):
        load(folder, "defaults: [base]")


def test_a_file_within_the_limits_is_read_whole(folder):
    texts = {"digits": "1" * 100_000 + "x", "slashes": "\\" * 100_000, "spaces": f"a{' ' * 100_000}b"}
    lines = [f"deep: {nested(38)}", "a: &a {x: [1, 2]}", "b: {<<: *a, y: *a}", "c: ${oc.select:.b}"]
    config = load(folder, arguments([*lines, *(f"{key}: {text}" for key, text in texts.items())]))
    assert str(config.workload.pop("deep")) == nested(38)
    b = {"x": [1, 2], "y": {"x": [1, 2]}}
    assert config.workload == {"_target_": "a.B", "a": {"x": [1, 2]}, "b": b, "c": b, **texts}


@pytest.mark.parametrize("read", [compose, sweep.expand])
@pytest.mark.parametrize(
    "override",
    [f"+workload.x={nested(2000)}", f"+workload.x={nested(39)}", f"+workload{'.x' * 2000}=1", f"seed={'int(' * 999}1"],
    ids=["lists", "one too many", "keys", "functions"],
)
def test_an_override_has_the_same_limit_on_depth(read, override):
    with pytest.raises(UsageError, match=r"override.*nested more than 40 levels"):
        read(["workload._target_=a.B", override])


def test_the_deepest_override_is_saved_as_a_scenario_that_can_be_read(folder):
    config = compose(["workload._target_=a.B", f"+workload.x={'{a:' * 38}1{'}' * 38}", f"description='{'(' * 99}'"])
    assert load(folder, to_yaml(config)).values() == config.values()
