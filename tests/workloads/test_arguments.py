import inspect
from importlib.resources import files

import pytest
from hydra.utils import get_class
from omegaconf import OmegaConf

CONFIGS = {
    file.name.removesuffix(".yaml"): OmegaConf.to_container(OmegaConf.create(file.read_text()))
    for file in sorted((files("rig") / "configs/workload").iterdir(), key=str)
}


def class_and_arguments(name):
    arguments = dict(CONFIGS[name])
    return get_class(arguments.pop("_target_")), arguments


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_lists_every_argument_with_its_default(name):
    cls, arguments = class_and_arguments(name)
    defaults = {key: parameter.default for key, parameter in inspect.signature(cls).parameters.items()}
    assert {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()} == defaults


@pytest.mark.parametrize("name", CONFIGS)
def test_a_bad_value_of_any_argument_is_refused_by_name(name):
    cls, arguments = class_and_arguments(name)
    for key in arguments:
        for value in (-1, "many", None, True, float("nan"), [], [0]):
            with pytest.raises(ValueError, match=rf"^{key}(\[0\])? must be"):
                cls(**{key: value})


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("spmm", {"layout": "bsr"}, "layout must be one of coo, csr, csc, not 'bsr'"),
        ("dlrm", {"batch_size": 7}, "batch_size must be an integer of at least 8, not 7"),
        ("dlrm", {"rows": 2.5}, "rows must be an integer of at least 1, not 2.5"),
        ("rank_drift", {"from_step": 0}, "from_step must be an integer of at least 1, not 0"),
    ],
)
def test_a_refusal_gives_the_valid_values(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        class_and_arguments(name)[0](**arguments)
