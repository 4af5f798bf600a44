from importlib.resources import files

import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf

HEALTHY = ["spmm", "empty_bags", "skipgram", "duplicate_indices", "trees", "gcn", "dlrm"]


@pytest.fixture
def build():
    """Build a workload from its file in configs/workload/."""

    def build(name, **arguments):
        return instantiate(OmegaConf.create((files("rig") / f"configs/workload/{name}.yaml").read_text()), **arguments)

    return build


@pytest.fixture(params=HEALTHY)
def healthy(request, build):
    return build(request.param)
