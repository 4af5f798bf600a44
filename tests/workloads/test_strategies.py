"""The healthy workloads under each strategy, and a sample of world sizes and dtypes."""

import pytest

import rig

STEPS = 3


@pytest.fixture
def passing_losses(tmp_path_factory):
    """Run a workload, require a clean pass, and return each step's loss, averaged over the ranks."""

    def passing_losses(workload, **keys):
        report = rig.run(workload, steps=STEPS, out=tmp_path_factory.mktemp("run") / "out", **keys)
        assert report.verdict == "pass", report.findings
        warnings = {finding.code for finding in report.findings if finding.severity == "warning"}
        assert warnings <= ({"placement.needs-gloo"} if keys["strategy"] == "ddp" else set()), report.findings
        ranks = [dict(history) for history in report.losses.values()]
        return [sum(rank[step] for rank in ranks) / len(ranks) for step in range(STEPS)]

    return passing_losses


def test_three_replicas_and_three_ranks_train_as_one_gpu_does(healthy, passing_losses):
    single = passing_losses(healthy, strategy="single")
    assert passing_losses(healthy, strategy="dp", world_size=3) == pytest.approx(single, rel=1e-3)
    assert passing_losses(healthy, strategy="ddp", world_size=3) == pytest.approx(single, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "arguments", "keys"),
    [
        ("empty_bags", {}, {"strategy": "ddp", "world_size": 8}),
        ("empty_bags", {}, {"strategy": "dp", "world_size": 8}),
        ("dlrm", {"sparse_optimizer": "adagrad"}, {"strategy": "ddp", "world_size": 1}),
        ("dlrm", {"sparse_optimizer": "sgd"}, {"strategy": "dp", "world_size": 1}),
        ("dlrm", {}, {"strategy": "single", "dtype": "fp16"}),
        ("dlrm", {}, {"strategy": "ddp", "world_size": 2, "dtype": "bf16", "autocast": True}),
        ("skipgram", {}, {"strategy": "single", "dtype": "bf16"}),
        ("spmm", {"layout": "csr"}, {"strategy": "dp", "world_size": 4, "dtype": "fp16"}),
        ("spmm", {"layout": "csc"}, {"strategy": "ddp", "world_size": 2, "dtype": "bf16"}),
        ("gcn", {"layout": "csr"}, {"strategy": "dp", "world_size": 2, "dtype": "bf16", "autocast": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_other_sizes_dtypes_layouts_and_optimizers_pass(build, passing_losses, name, arguments, keys):
    assert all(0 < loss < 1000 for loss in passing_losses(build(name, **arguments), **keys))


def test_gloo_cannot_reduce_fp16_sparse_gradients(tmp_path):
    report = rig.run(scenario="dlrm_ddp", dtype="fp16", out=tmp_path / "out")
    cause = next(finding for finding in report.findings if finding.severity == "error")
    assert (report.exit_code, cause.code) == (1, "gradient.half-sparse")
    assert "cadd_sparse" in cause.message
