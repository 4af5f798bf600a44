"""Each scenario, run by the rig from end to end."""

import linecache
from importlib.resources import files
from importlib.util import find_spec

import pytest

import rig

SPARSE_GRADIENTS = ["empty_bags", "skipgram_empty_bag", "duplicate_indices", "dlrm_ddp"]
HEALTHY = ["spmm_single", "spmm_dp", "spmm_ddp", "cat_grad_shape_fixed", "gcn_ddp", *SPARSE_GRADIENTS]
SHARDED = ["two_tasks_fsdp", "dlrm_torchrec"]
FAULTY = {
    "spmm_dp_split_operand": {"placement.split-operand", "placement.unregistered-tensor"},
    "spmm_dp_attribute": {"placement.unregistered-tensor"},
    "spmm_ddp_sparse_buffer": {"placement.sparse-buffer"},
    "cat_grad_shape": {"gradient.activation-resized"},
    "rank_drift": {"step.hyperparameters-differ"},
    "duplicate_indices_bf16": {"parity.saturated-sum"},
    "unequal_label_counts": {"parity.global-batch-differs"},
    "sparse_grad_summed": {"parity.replay-differs"},
    "two_tasks_skipped_head": {"reduction.different-parameters"},
    "ids_beyond_table": {"gradient.id-out-of-range"},
}
needs_torchrec = pytest.mark.skipif(not find_spec("torchrec"), reason="TorchRec is not installed")


@pytest.fixture
def reproduce(tmp_path):
    """Run a faulty scenario, require exactly its root causes, and return them by code."""

    def reproduce(scenario, **keys):
        report = rig.run(scenario=scenario, out=tmp_path / "out", **keys)
        causes = {f.code: f for f in report.findings if f.severity == "error" and f.caused_by is None}
        assert set(causes) == FAULTY[scenario], report.findings
        assert (report.verdict, report.expected, report.exit_code) == ("fail", True, 0)
        return causes

    return reproduce


def test_every_scenario_is_tested_and_documented(request):
    names = {file.name.removesuffix(".yaml") for file in (files("rig") / "configs/scenario").iterdir()}
    assert names == {*HEALTHY, *SHARDED, *FAULTY}
    manual = (request.config.rootpath / "docs/scenarios.md").read_text()
    assert {name for name in names if f"`{name}`" not in manual} == set()


@pytest.mark.parametrize("scenario", HEALTHY)
def test_a_healthy_scenario_passes(scenario, tmp_path):
    report = rig.run(scenario=scenario, out=tmp_path / "out")
    assert (report.verdict, report.expected, report.exit_code) == ("pass", False, 0), report.findings
    warnings = {finding.code for finding in report.findings if finding.severity == "warning"}
    assert warnings == ({"placement.needs-gloo"} if scenario in SPARSE_GRADIENTS else set())
    for family in "placement", "gradient", "step", "parity":
        assert report.checks[family].status == "passed"
        assert report.checks[family].compared > 0


@pytest.mark.parametrize("scenario", [SHARDED[0], pytest.param(SHARDED[1], marks=needs_torchrec)])
def test_a_sharded_scenario_passes_and_resumes_at_another_world_size(scenario, run):
    report = run(scenario=scenario, steps=2, resume=1, resume_world_size=1)
    assert (report.verdict, {each.severity for each in report.findings} - {"note"}) == ("pass", set()), str(report)
    for family in "placement", "gradient", "reduction", "step", "parity":
        assert (report.checks[family].status, report.checks[family].compared > 0) == ("passed", True)
    assert [each for family in ("step", "parity") for each in report.checks[family].skipped] == []


def test_the_gcns_loss_falls_on_every_rank(tmp_path):
    losses = rig.run(scenario="gcn_ddp", out=tmp_path / "out").losses
    assert sorted(losses) == [0, 1]
    for history in losses.values():
        assert history[-1][1] < history[0][1] / 4


def test_a_split_operand_has_both_faults(reproduce):
    causes = reproduce("spmm_dp_split_operand")
    assert causes["placement.split-operand"].step == 0
    assert causes["placement.unregistered-tensor"].tensor == "matrix"


def test_a_plain_attribute_is_named(reproduce):
    finding = reproduce("spmm_dp_attribute")["placement.unregistered-tensor"]
    assert finding.tensor == "matrix"
    assert "cuda:0" in finding.message


def test_a_sparse_buffer_is_named(reproduce):
    assert reproduce("spmm_ddp_sparse_buffer")["placement.sparse-buffer"].tensor == "matrix"


@pytest.mark.parametrize(
    ("scenario", "keys"),
    [
        ("spmm_dp_split_operand", {"strategy": "single", "world_size": 1}),
        ("spmm_dp_attribute", {"strategy": "single", "world_size": 1}),
        ("spmm_ddp_sparse_buffer", {"strategy": "dp"}),
    ],
)
def test_a_placement_fault_needs_its_strategy(scenario, keys, tmp_path):
    report = rig.run(scenario=scenario, expect=[], steps=2, out=tmp_path / "out", **keys)
    assert report.verdict == "pass", report.findings


def test_padding_through_data_names_the_module_the_line_and_both_shapes(reproduce):
    finding = reproduce("cat_grad_shape")["gradient.activation-resized"]
    for name in "encoder", "[57, 1, 512]", "[85, 1, 512]":
        assert name in f"{finding.tensor} {finding.message}"
    file, line = finding.where.rsplit(":", 1)
    assert file.endswith("trees.py")
    assert "states.data = " in linecache.getline(str(files("rig.workloads") / "trees.py"), int(line))


@pytest.mark.parametrize(("keys", "rank", "step"), [({}, 1, 3), ({"workload.rank": 0, "workload.from_step": 6}, 0, 6)])
def test_a_drifting_learning_rate_names_the_rank_the_step_and_the_setting(reproduce, keys, rank, step):
    finding = reproduce("rank_drift", **keys)["step.hyperparameters-differ"]
    assert (list(finding.ranks), finding.step) == ([rank], step)
    assert "lr" in finding.message


def test_a_bf16_sum_stops_at_256(reproduce):
    finding = reproduce("duplicate_indices_bf16", strategy="single", steps=1)["parity.saturated-sum"]
    assert (finding.step, finding.tensor) == (0, "table.weight")
    assert "has 256 instead of 20481" in finding.message


def test_unequal_label_counts_match_the_replay_and_not_the_global_batch(reproduce):
    assert reproduce("unequal_label_counts", steps=2)["parity.global-batch-differs"].step == 0


def test_a_summed_sparse_gradient_is_named_with_its_scale(reproduce):
    finding = reproduce("sparse_grad_summed", steps=2)["parity.replay-differs"]
    assert (finding.step, finding.tensor) == (0, "tables.0.weight")
    for part in "2.00 x the reference, the world size: summed, not averaged", "threshold", "Worst rows":
        assert part in finding.message


def test_a_skipped_head_is_named_with_the_one_that_took_its_place(reproduce):
    finding = reproduce("two_tasks_skipped_head", steps=1)["reduction.different-parameters"]
    assert ("heads.0.weight" in finding.message, "heads.1.weight" in finding.message) == (True, True)


@needs_torchrec
def test_a_table_that_is_too_short_is_named(reproduce):
    finding = reproduce("ids_beyond_table", steps=1)["gradient.id-out-of-range"]
    assert (finding.step, finding.tensor) == (0, "tables.embedding_bags.t0.weight")
