import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from rig.config.compose import DEFAULTS_FILE, compose
from rig.config.schema import KEYS, Config
from rig.config.yaml_file import read
from rig.errors import UsageError

MINE = "workload._target_=mine.Model"
TABLE = {"_target_": "mine.Table", "rows": 20, "sizes": [1, 2]}


def test_the_defaults_file_and_the_schema_agree():
    content = read(DEFAULTS_FILE).content
    assert tuple(content) == KEYS
    assert content == Config().values()


def test_a_scenario_and_overrides(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    config = compose(["+scenario=base", "+steps=3", "out=here"], [Path(folder.name)])
    assert config == Config(
        workload=TABLE,
        strategy="dp",
        world_size=4,
        steps=3,
        out="here",
        expect=["run.crash"],
        description="The base",
        scenario="base",
        explicit=frozenset({"steps", "out"}),
        overrides=("--config-dir", str(folder), "+scenario=base", "+steps=3"),
    )
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("overrides", "workload"),
    [
        (f"{MINE} +workload.dim=64", {"_target_": "mine.Model", "dim": 64}),
        (f"+workload.dim=64 +{MINE}", {"_target_": "mine.Model", "dim": 64}),
        (f"{MINE} +workload.mlp.width=8", {"_target_": "mine.Model", "mlp": {"width": 8}}),
        ("workload={_target_:mine.Model,dim:2}", {"_target_": "mine.Model", "dim": 2}),
        ("workload=graph", {"_target_": "mine.Graph", "nodes": 5}),
        ("workload.nodes=6 +workload=graph", {"_target_": "mine.Graph", "nodes": 6}),
        ("scenario=base.yaml workload.rows=100", TABLE | {"rows": 100}),
        ("+scenario=base workload.sizes.1=7", TABLE | {"sizes": [1, 7]}),
        ("+scenario=base ~workload.sizes", {"_target_": "mine.Table", "rows": 20}),
        ("workload=table +scenario=base", TABLE | {"rows": 10}),
        ("+scenario=base workload=graph", {"_target_": "mine.Graph", "nodes": 5}),
        (f"+scenario=base +workload.dim=1 {MINE}", {"_target_": "mine.Model", "dim": 1}),
        ("+scenario=base workload._target_=mine.Table", TABLE),
        ("+scenario=base strategy=single workload.rows=${world_size}", TABLE | {"rows": 1}),
    ],
)
def test_ways_to_name_a_workload(folder, overrides, workload):
    assert compose(overrides.split(), [folder]).workload == workload


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("strategy=DDP", "ddp"),
        ("steps=1e3", 1000),
        ("steps=${oc.env:RIG_TEST_STEPS}", 7),
        ("seed=4294967295", 2**32 - 1),
        ("world_size=1024", 1024),
        ("timeout=5", 5.0),
        ("strict=yes", True),
        ("out=1.10", "1.10"),
        ("out=runs/é (1)", "runs/é (1)"),
        ("out=~/run", str(Path.home() / "run")),
        ("out=run-${seed}", "run-0"),
        ("silence=step.*:items.*", ["step.*:items.*"]),
        ("promote=[a.b,c.d:x]", ["a.b", "c.d:x"]),
        ("expect=null", []),
    ],
)
def test_values_are_normalised(monkeypatch, override, value):
    monkeypatch.setenv("RIG_TEST_STEPS", "7")
    got = getattr(compose([MINE, override]), override.partition("=")[0])
    assert (got, type(got)) == (value, type(value))


def test_single_overrides_a_world_size_that_was_not_typed(folder):
    assert compose([MINE, "strategy=single"]).world_size == 1
    assert compose(["+scenario=base", "strategy=single"], [folder]).world_size == 1
    assert compose([MINE, "strategy=single", "world_size=1"]).world_size == 1


@pytest.mark.parametrize("override", ["expect=[]", "~expect"])
def test_expect_can_be_cleared(folder, override):
    assert compose(["+scenario=base", override], [folder]).expect == []


def test_the_recorded_overrides_repeat_the_run():
    config = compose([MINE, "+workload.name='a b'", "dtype=bf16", "autocast=true", "+out=here"])
    assert compose(config.overrides) == replace(config, out=None, explicit=config.explicit - {"out"})


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("+scenaro=x", ["'scenaro'", "Did you mean 'scenario'?"]),
        ("worldsize=2", ["Did you mean 'world_size'?"]),
        ("+scenario=spm_dp", ["unknown scenario 'spm_dp'", "Did you mean 'spmm_dp'?"]),
        ("+scenario=spmm_dp +scenario=spmm_ddp", ["twice", "spmm_dp", "spmm_ddp"]),
        ("+scenario=[spmm_dp,spmm_ddp]", ["scenario takes one name"]),
        ("+scenario=spmm_dp,spmm_ddp", ["several values"]),
        ("spmm_dp", ["+scenario=spmm_dp"]),
        ("=3", ["key=value"]),
        ("workload=my.Model", ["workload._target_=my.Model"]),
        ("workload._target_=models/my.py", ["workload._target_", "dotted name"]),
        ("_target_=my.Model", ["workload._target_"]),
        ("workload@x=spmm", ["package"]),
        ("workload.dim=3", ["+workload.dim="]),
        ("+workload.rows=1 workload.row=3", ["Did you mean 'rows'?"]),
        ("+workload.rows=1 +workload.rows.x=3", ["workload.rows.x"]),
        ("+workload.sizes=[1] workload.sizes.1=3", ["a list of 1"]),
        ("+workload.a-b=1", ["'a-b'"]),
        ("~workload.rows", ["cannot delete workload.rows"]),
        ("steps.x=1", ["steps.x"]),
        ("hydra.run.dir=x", ["`out`"]),
        ("strategy=zero", ["strategy", "single, dp, ddp, fsdp, torchrec"]),
        ("strategy=torchrec dtype=bf16", ["autocast=true"]),
        ("strategy=torchrec hunt=true", ["strategy=ddp"]),
        ("strategy=fsdp resume_world_size=1", ["resume=1"]),
        ("resume=1 resume_world_size=1", ["strategy=fsdp or torchrec"]),
        ("strategy=fsdp resume=1 resume_world_size=4", ["below world_size=2", "the larger one"]),
        ("dtype=bfloat16", ["Did you mean 'bf16'?"]),
        ("launcher=x", ["launcher", "local"]),
        ("world_size=0", ["world_size", "1 to 1024"]),
        ("world_size=1025", ["world_size", "1 to 1024"]),
        ("world_size=true", ["world_size", "whole number"]),
        ("world_size=2.5", ["world_size", "whole number"]),
        ("steps=0", ["steps", "at least 1"]),
        ("steps=inf", ["steps"]),
        ("seed=-1", ["seed"]),
        ("seed=4294967296", ["seed"]),
        ("timeout=0", ["timeout"]),
        ("timeout=inf", ["timeout"]),
        ("timeout=nan", ["timeout"]),
        ("strict=1", ["strict", "true or false"]),
        ("out=", ["out"]),
        ("expect=3", ["expect", "list"]),
        ("silence=a.b:", ["silence", "CODE:TENSOR"]),
        ("silence=a,b", ["silence=[a,b]"]),
        ("strategy=single world_size=2", ["world_size=2", "strategy=single"]),
        ("strategy=dp device=cpu", ["strategy=dp", "device=virtual"]),
        ("backend=nccl device=cpu", ["backend=gloo"]),
        ("autocast=true", ["autocast", "dtype=bf16"]),
        ("strategy=[dp", ["cannot parse", "strategy=[dp"]),
        ("steps=${nope}", ["steps", "'nope'"]),
        ("steps=${steps}", ["steps", "Recursive"]),
        ("description='${'", ["description"]),
        ("+workload.path=???", ["workload.path has no value"]),
    ],
)
def test_bad_overrides_get_one_line(overrides, words):
    with pytest.raises(UsageError) as caught:
        compose([MINE, *overrides.split()])
    assert "\n" not in str(caught.value)
    assert [word for word in words if word not in str(caught.value)] == []
