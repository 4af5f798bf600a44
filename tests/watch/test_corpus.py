"""`make corpus` gives every script to the command. Here a few go that way, and most silent ones to `rig.watch`."""

import importlib.util
import runpy
import sys

import pytest
import torch.distributed as dist

import rig
from corpus import score
from rig.launch import verdicts
from rig.store.folder import RunFolder
from tests.toys import roots

PLAIN = [name for name, case in score.FAULTS.items() if (case["kind"], case["flags"][1:]) == ("silent", ["2"])]
PLAIN_HEALTHY = [name for name, case in score.HEALTHY.items() if "--parity" not in case["flags"]]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("per_rank_token_mean", "parity.one-rank-differs"),
        ("metric_reduced_on_rank0_only", "run.collective-mismatch"),
    ],
)
def test_through_the_command(name, code):
    broken, fixed = score.faulty(name), score.faulty(name, "--fixed")
    assert (fixed.status, fixed.findings) == (0, [])
    assert score.diagnosis(name, broken, fixed).code == code
    assert score.shortfall(name, broken) is None


@pytest.fixture
def watched(tmp_path, monkeypatch):
    for name in ("init_process_group", "destroy_process_group"):  # the test has its group already
        monkeypatch.setattr(dist, name, lambda *_, **__: None)

    def watched(path, *arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        with rig.watch(out=tmp_path / f"{path.replace('/', '-')}{len(arguments)}") as watch:
            _kept = runpy.run_path(str(score.HERE / path), run_name="__main__")
        findings = [each for each in watch.report.findings if each.severity != "note"]
        return score.Outcome(watch.report.exit_code, findings, weights_differ=False)

    return watched


@pytest.mark.distributed(device="cpu")
@pytest.mark.parametrize("name", [name for name in PLAIN if not name.startswith("rec_")])
def test_a_silent_fault_is_named_and_its_twin_passes(name, watched):
    assert_named(name, watched)


@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")
@pytest.mark.distributed(device="cpu")
def test_the_torchrec_scripts(watched):
    """In one launch, since importing TorchRec takes longer than any of them."""
    for name in (name for name in PLAIN if name.startswith("rec_")):
        assert_named(name, watched)
    for name in (name for name in PLAIN_HEALTHY if name.startswith("rec_")):
        outcome = watched(f"healthy/{name}.py")
        assert (outcome.status, outcome.findings) == (0, []), name


def assert_named(name, watched):
    broken, fixed = watched(f"faults/{name}.py"), watched(f"faults/{name}.py", "--fixed")
    assert (fixed.status, fixed.findings) == (0, [])
    assert score.diagnosis(name, broken, fixed), broken
    assert score.shortfall(name, broken) is None


@pytest.mark.distributed(device="cpu")
@pytest.mark.parametrize("name", [name for name in PLAIN_HEALTHY if not name.startswith("rec_")])
def test_a_tricky_healthy_script_passes(name, watched):
    outcome = watched(f"healthy/{name}.py")
    assert outcome.status == 0
    # One has a head that nobody uses, and one updates a copy of its model by hand.
    assert {each.code for each in outcome.findings} <= {"gradient.unreached", "step.not-optimized"}


@pytest.mark.distributed(device="cpu")
def test_a_crash_on_the_cpu_is_blamed_on_no_device(watched, tmp_path):
    with pytest.raises(RuntimeError, match="Expected dim 0 size 12"):
        watched("faults/node_features_split_before_spmm.py")
    [out] = tmp_path.glob("faults-*")
    assert roots(verdicts.stored(RunFolder(out))) == [("error", "placement.split-operand", "adj")]
