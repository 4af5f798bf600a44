import json
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

import rig
from rig.config.hunt_case import COUNTS, KINDS, Case
from rig.hooks.meter import Meter
from rig.hooks.recorder import Recorder
from rig.rank.edge_cases import Rewriting
from rig.search import hunt_cases
from rig.training.strategies import RankInfo
from rig.workloads.dlrm import Dlrm
from tests.toys import DuplicateDroppingTable, Net, Toy, TwoOptimizers, roots
from tests.workloads.test_guards import WithOldBackward, WithOldSparseAdam


class OldOptimizer(WithOldSparseAdam, TwoOptimizers):
    pass


class OldKernel(WithOldBackward, Dlrm):
    pass


class DistinctIds(Toy):
    """No id occurs twice, so its batches hide that the table drops duplicates."""

    def model(self):
        model = Net()
        model.table = DuplicateDroppingTable(100, 4, sparse=True)
        model.mix = lambda vectors: vectors.mean(1)
        return model

    def batch(self, step, rank, world_size):
        ids = torch.randperm(100, generator=torch.Generator().manual_seed(step))[:72].view(24, 3)
        return ids[rank::world_size], super().batch(step, rank, world_size)[1]


def test_the_empty_gradient_bug_needs_all_ranks_empty(run):
    report = run(OldOptimizer(), hunt=True, steps=2, device="cpu")
    assert (report.verdict, report.checks["hunt"].status) == ("fail", "failed")
    assert "all bags empty" in report.findings[0].message
    assert "no entries" in report.findings[0].message
    assert report.run.command == "rig.run(workload, device='cpu', steps=1, hunt_case='empty')"
    out = Path(report.run.out)
    assert json.loads((out / "report.json").read_text())["verdict"] == "fail"
    assert sorted(path.name for path in (out / "attempt-0").iterdir()) == ["rank-0", "rank-1"]


def test_the_empty_lookup_bug_shrinks_to_one_table_and_replica(run):
    report = run(OldKernel(tables=2), hunt=True, steps=2, strategy="dp")
    assert "invalid configuration argument" in report.findings[0].message
    assert "hunt_case='empty/rank:0/table:tables.0'" in report.run.command


@pytest.mark.slow
def test_the_duplicate_bug_shrinks_to_two_ids_and_its_command_replays_it(command, request):
    root = {"PYTHONPATH": str(request.config.rootpath)}
    hunted = command(f"workload._target_={__name__}.DistinctIds", "strategy=single", "steps=2", "hunt=true", **root)
    assert hunted.returncode == 1, hunted.stdout + hunted.stderr
    [again] = [shlex.split(line)[4:] for line in hunted.stdout.splitlines() if line.startswith("again: ")]
    assert again[-2] == "steps=1"
    assert again[-1] in ("hunt_case=one-id/ids:2", "hunt_case=one-id/ids:1")  # one may meet an id of the batch
    replayed = command(*again, **root)
    assert replayed.returncode == 1
    assert "parity.wrong-kernel" in replayed.stdout


def test_a_healthy_model_survives_every_kind(run):
    class Padded(TwoOptimizers):
        def model(self):
            return Net(padding_idx=0)

    report = run(Padded(), hunt=True, steps=2, device="cpu")
    assert (report.verdict, roots(report)) == ("pass", []), str(report)
    assert (report.checks["hunt"].status, report.checks["hunt"].compared) == ("passed", 15)


def test_a_model_without_lookups_is_not_hunted(run):
    result = run(scenario="spmm_single", hunt=True, steps=1).checks["hunt"]
    assert (result.status, result.compared) == ("not_checked", 0)
    assert "no Embedding" in result.skipped[0].reason


def test_a_case_that_applies_to_nothing_says_so(run):
    skipped = run(Toy(), hunt_case="empty/table:tabel", strategy="single", steps=1).checks["parity"].skipped
    assert [each.what for each in skipped] == ["the case empty/table:tabel"]


def test_a_refused_workload_leaves_no_folder(tmp_path):
    with pytest.raises(rig.UsageError, match="does not import"):
        rig.run({"_target_": "no.Such"}, hunt=True, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("text", ["", "full", "empty/ids:3", "count/ids:0", "empty/rank:2", "ends/row:x"])
def test_a_bad_case_is_refused(text, run):
    with pytest.raises(rig.UsageError, match="hunt_case"):
        run(Toy(), hunt_case=text)


@pytest.mark.parametrize("seed", range(5))
def test_shrinking_finds_the_threshold_the_table_and_the_rank(seed):
    def fails(case):
        return case.ids > 1000 and case.table in (None, "b") and case.rank in (None, 2)

    small = hunt_cases.shrunk(Case("count", ids=1023, row=77), ["a", "b", "c"], 4, seed, fails)
    assert small == Case("count", ids=1001, rank=2, table="b") == Case.parse(str(small))


def looked_up(case, table, *args, step=0, **kwargs):
    """The output, and the positional inputs that reached the table."""
    rank_info, seen = RankInfo("single", 1, 0, torch.device("cpu")), []
    rewriting = Rewriting(case, table, rank_info, Recorder(lambda event: None, Meter()))
    table.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    with rewriting.watching(step):
        return table(*args, **kwargs), seen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["rows", "offsets", "last offset", "no ids", "plain"])
def test_every_kind_keeps_the_outputs_shape(kind, form):
    ids, weights = torch.arange(12, dtype=torch.int32), torch.ones(12, requires_grad=True)
    table = nn.EmbeddingBag(20, 3, mode="sum", padding_idx=1, include_last_offset=form in ("last offset", "rows"))
    offsets = torch.tensor([0, 5, 5, 9, 12], dtype=torch.int32)
    inputs = {
        "rows": {"input": ids.view(4, 3), "per_sample_weights": weights.view(4, 3)},
        "offsets": {"input": ids, "offsets": offsets[:4], "per_sample_weights": weights},
        "last offset": {"input": ids, "offsets": offsets},
        "no ids": {"input": ids[:0], "offsets": offsets[:4] * 0, "per_sample_weights": weights[:0]},
        "plain": {"input": ids[:4]},
    }[form]
    output, _ = looked_up(Case(kind), nn.Embedding(20, 3, padding_idx=1) if form == "plain" else table, **inputs)
    assert output.shape == (4, 3)
    assert (not output.any()) == (
        kind == "padding" or (form != "plain" and kind == "empty") or (form == "no ids" and kind != "count")
    )


def test_each_step_gets_the_next_count_and_step_one_is_not_rewritten():
    ids = torch.arange(12).view(4, 3)
    seen = [
        looked_up(Case("count", row=7), nn.EmbeddingBag(20, 3), ids, step=n)[1][0] for n in range(Case("count").steps)
    ]
    assert torch.equal(seen.pop(1), ids)
    assert [each.tolist() for each in seen] == [[7] * count for count in COUNTS]


def test_a_schedule_that_ends_with_the_run_is_not_reported(run):
    class Short(Toy):
        def schedulers(self, optimizers):
            return torch.optim.lr_scheduler.OneCycleLR(optimizers[0], 0.02, total_steps=4)

    report = run(Short(), hunt=True, steps=4, strategy="single", device="cpu")
    assert (report.verdict, report.checks["hunt"].status) == ("pass", "passed"), str(report)
    [skipped] = [each for each in report.checks["hunt"].skipped if "ordinary batches" in each.reason]
    assert skipped.what.startswith("count/")
