import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rig.config.compose import compose, from_keywords
from rig.config.schema import Config
from rig.errors import UsageError


def test_keywords_become_plain_values():
    keywords = {"steps": np.int64(3), "out": Path("a/${b}"), "silence": ("a.b", "c.*:x"), "promote": "d.e"}
    config = from_keywords(keywords, has_workload=True)
    assert config == Config(
        steps=3,
        out="a/${b}",
        silence=["a.b", "c.*:x"],
        promote=["d.e"],
        explicit=frozenset(keywords),
        overrides=("steps=3", "silence=[a.b,c.*:x]", "promote=d.e"),
    )
    assert type(config.steps) is int


def test_an_instance_replaces_the_scenarios_workload(folder):
    config = from_keywords({"scenario": "base", "config_dir": folder}, has_workload=True)
    assert (config.workload, config.strategy, config.scenario) == ({}, "dp", "base")


@pytest.mark.parametrize(
    ("given", "workload"),
    [
        ({"dim": 2}, {"_target_": "mine.Table", "rows": 20, "sizes": [1, 2], "dim": 2}),
        ({"dim": 2, "_target_": "a.B"}, {"_target_": "a.B", "dim": 2}),
        ("graph", {"_target_": "mine.Graph", "nodes": 5}),
    ],
)
def test_a_workload_keyword_on_a_scenario(folder, given, workload):
    config = from_keywords({"scenario": "base", "config_dir": [str(folder)], "workload": given}, has_workload=False)
    assert config.workload == workload
    assert compose(config.overrides[2:], [folder]) == config


def test_the_recorded_overrides_repeat_the_run():
    texts = ["", "a b", "it's", 'a\\"b', "end\\", "${x}", "1", "null", "True", "inf", "é,=[", "a\nb"]
    workload = {"_target_": "a.B", "texts": texts, "nested": {"lr": 1e-7, "on": False, "none": None}}
    config = from_keywords({"workload": workload, "timeout": 0.5, "description": "a, b"}, has_workload=False)
    assert config.workload == workload
    assert compose(config.overrides) == config


@pytest.mark.parametrize(
    ("keywords", "override"),
    [
        ({"world_size": 0}, "world_size=0"),
        ({"steps": True}, "steps=true"),
        ({"stratgy": "dp"}, "stratgy=dp"),
        ({"scenario": "spm_dp"}, "+scenario=spm_dp"),
        ({"strategy": "single", "world_size": 2}, "strategy=single world_size=2"),
    ],
)
def test_the_messages_are_the_command_lines(keywords, override):
    with pytest.raises(UsageError) as by_keyword:
        from_keywords(keywords, has_workload=True)
    with pytest.raises(UsageError) as by_override:
        compose(override.split())
    assert str(by_keyword.value) == str(by_override.value)


@pytest.mark.parametrize(
    ("keywords", "has_workload", "message"),
    [
        ({}, False, "no workload to run"),
        ({"workload": {"dim": 2}}, True, "given twice"),
        ({"workload": {"_target_": "a.B", "data": object()}}, False, r"workload\.data must be"),
        ({"configdir": "."}, True, "Did you mean 'config_dir'"),
        ({"config_dir": 3}, True, "config_dir must be"),
        ({"dtype": np.float32}, True, "dtype must be one of fp32, bf16, fp16"),
        ({"dtype": np.float32, "out": "${x}"}, True, "dtype"),
        ({"explicit": ()}, True, "unknown key 'explicit'"),
    ],
)
def test_bad_keywords(keywords, has_workload, message):
    with pytest.raises(UsageError, match=message):
        from_keywords(keywords, has_workload=has_workload)


@pytest.mark.slow
def test_keywords_without_a_scenario_load_neither_hydra_nor_torch():
    code = (
        "import sys; from rig.config.compose import from_keywords;"
        "from_keywords({'steps': 2}, has_workload=True);"
        "print({'hydra', 'omegaconf', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
