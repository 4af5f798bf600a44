"""Every scenario, as it is shipped and cut down to one GPU."""

from importlib.resources import files

import pytest
import torch

from rig.config.compose import from_keywords

SCENARIOS = sorted(file.name.removesuffix(".yaml") for file in (files("rig") / "configs/scenario").iterdir())
# tests/workloads runs them all on virtual GPUs.
SAMPLE = ["spmm_dp_attribute"]


def shipped(scenario):
    return from_keywords({"scenario": scenario}, has_workload=False)


def require(kind, count):
    if kind == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} real GPU(s)")


def causes(report):
    return {each.code for each in report.findings if each.severity == "error" and each.caused_by is None}


@pytest.mark.parametrize(
    ("kind", "scenario"),
    [
        *(("virtual", name) for name in SAMPLE),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in SCENARIOS),
    ],
)
def test_as_shipped(run, kind, scenario):
    config = shipped(scenario)
    require(kind, config.world_size)
    report = run(scenario=scenario, device=kind, steps=config.steps)
    assert (report.exit_code, causes(report), report.emulated) == (0, set(config.expect), kind == "virtual"), report


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_one_gpu(run, kind, scenario):
    """Most faults need a second rank or replica, so they may be gone. No other may appear."""
    require(kind, 1)
    keys = {"scenario": scenario, "world_size": 1, "expect": [], "steps": 2}
    report = run(device=kind, **keys)
    assert report.verdict != "incomplete", report
    assert causes(report) <= set(shipped(scenario).expect), report
    if kind == "cuda":
        assert (report.emulated, causes(report)) == (False, causes(run(device="virtual", **keys)))
