"""TorchRec, with the real package. tests/watch/test_corpus.py runs the faults that have a script in the corpus."""

import gc
import importlib.util
import itertools
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp

import rig
from rig.hooks import light
from rig.hooks.device_meter import DeviceMeter
from rig.rank import session
from tests.checks.pairs import skipped
from tests.toys import roots

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")

USER, ITEM, QUERY = (f"tables.embedding_bags.{name}.weight" for name in ("user", "item", "query"))


@pytest.fixture
def watched(tmp_path):
    numbers = itertools.count()

    def watched(train, **options):
        with rig.watch(out=tmp_path / str(next(numbers)), **options) as watch:
            train()
        return watch.report

    return watched


@pytest.mark.distributed(device="cpu")
def test_sharded_collections(watched, monkeypatch, tmp_path):
    """In one launch, since importing TorchRec takes longer than any of these."""
    from tests import ranker

    healthy_jobs_pass_unchanged(ranker, watched)
    a_resume_needs_the_fused_state(ranker, watched, tmp_path)
    what_is_not_covered_is_named(ranker, watched, monkeypatch)
    monkeypatch.setattr(session, "Meter", DeviceMeter)  # as on a GPU
    faults_of_the_kernel_are_named(ranker, watched)


def healthy_jobs_pass_unchanged(r, watched):
    plan = r.sharding_plan
    by_rows = {name: plan.row_wise() for name in r.FEATURES}
    unfused = {"item": plan.table_wise(rank=0, compute_kernel="dense")}
    sequences = {"country": plan.table_wise(rank=0)}  # on a CPU, the dense kernel pools them
    for train in (
        lambda: r.Job(r.Ranker(weighted=True), torch.optim.SGD).pipeline(),
        lambda: r.Job(r.Ranker(pooling="MEAN"), layout=r.four_shardings() | unfused).train(),
        lambda: r.Job(r.Ranker(100_000, "MEAN"), r.RowWiseAdagrad, layout=by_rows, ids=100_000).train(),
        lambda: r.Job(r.Ranker(pooling=None), layout=r.four_shardings() | sequences).train(),
    ):
        seen = []

        def finish(train=train, seen=seen):
            job = train()
            seen.append((job.weights(), torch.get_rng_state(), weakref.ref(job.net.tables)))
            del job
            gc.collect()
            assert seen[-1][2]() is None

        finish()
        report = watched(finish)
        assert (report.verdict, report.findings) == ("pass", [])
        assert report.checks["reduction"].compared == r.STEPS * (len(r.FEATURES) + 2)
        assert "tables." not in skipped(report, "step")
        torch.testing.assert_close(seen[0][:2], seen[1][:2], rtol=0, atol=0)


def a_resume_needs_the_fused_state(r, watched, folder):
    def resume(with_state):
        first = r.Job(r.Ranker(), ids=8).train()  # no id reaches rank 1's rows of the item table
        dcp.save({"model": first.model.state_dict(), "fused": first.optimizer.state_dict()}, checkpoint_id=folder / "c")
        del first
        job = r.Job(r.Ranker(), ids=8)
        state = {"model": job.model.state_dict()} | ({"fused": job.optimizer.state_dict()} if with_state else {})
        dcp.load(state, checkpoint_id=folder / "c")
        job.model.load_state_dict(state["model"])
        job.train(first=r.STEPS)

    assert roots(report := watched(lambda: resume(True))) == []
    assert "keep what dcp.load read" in skipped(report, "step")
    lost = {("warning", "step.lost-on-resume", name) for name in (USER, ITEM, QUERY)}
    assert set(roots(watched(lambda: resume(False)))) == lost


def what_is_not_covered_is_named(r, watched, monkeypatch):
    from torchrec import version
    from torchrec.distributed import fbgemm_qcomm_codec as codecs
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    half = codecs.QCommsConfig(codecs.CommType.FP16, codecs.CommType.FP16)
    registry = codecs.get_qcomm_codecs_registry(half, device=torch.device("cpu"))
    sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=registry)
    report = watched(lambda: r.Job(r.Ranker(), sharder=sharder).train())
    assert report.findings == []
    assert f"{USER}: quantised collectives" in skipped(report, "reduction")
    with monkeypatch.context() as patch:
        patch.setattr(version, "__version__", "9.0.0")
        report = watched(lambda: r.Job(r.Ranker()).train())
    assert report.findings == []
    assert all(f"{USER}: the rig reads the tables of TorchRec 1.8" in skipped(report, f) for f in ("step", "reduction"))


def faults_of_the_kernel_are_named(r, watched):
    def train():
        job = r.Job(r.Ranker(), r.RowWiseAdagrad, ids=8)
        weights = job.net.tables.embedding_bags["item"].weight.detach()

        def spoil(*_):
            weights[:] *= 0.99

        # The kernel of the row-wise table decays all its rows, right after its update.
        [kernel] = job.net.tables._lookups[1]._emb_modules
        kernel.register_forward_hook(lambda _, __, output: (output.grad_fn.register_hook(spoil), None)[1])
        job.train()

    report = watched(train)
    assert set(roots(report)) == {
        ("error", "step.untouched-rows", ITEM),
        ("error", "step.wrong-update", ITEM),
        ("note", "step.state-split", QUERY),
    }


@pytest.mark.distributed(world_size=1, device="cpu")
def test_one_rank(watched):
    from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

    from tests import ranker as r

    def tables_alone():
        net = r.Ranker()
        net.head = torch.nn.AdaptiveAvgPool1d(1)
        r.Job(net, layout={name: r.sharding_plan.table_wise(rank=0) for name in r.FEATURES}).train()

    def unsharded():
        net = fuse_embedding_optimizer(r.Ranker(device="cpu"), torch.optim.SGD, {"lr": 0.1}, torch.device("cpu"))
        optimizer = torch.optim.SGD(net.head.parameters(), 0.1)
        for step in range(r.STEPS):
            optimizer.zero_grad()
            net(r.batch(step))[0].backward()
            optimizer.step()

    def halved_from(first):
        net = r.Ranker(100_000)
        job = r.Job(net, torch.optim.SGD, layout={name: r.sharding_plan.table_wise(rank=0) for name in r.FEATURES})
        [kernel], weights = net.tables._lookups[0]._emb_modules, net.tables.embedding_bags["item"].weight.detach()

        def spoil(_, __, output):
            before = weights[: job.ids].clone()
            output.grad_fn.register_hook(lambda *_: (weights[: job.ids].lerp_(before, 0.5), None)[1])

        for step in range(light.FIRST_UPDATES + 3):
            if step == first:
                kernel.register_forward_hook(spoil)
            job.step(job.batch(step))

    def freed_with_nan():
        net = r.Ranker(100_000)
        r.Job(net, layout={name: r.sharding_plan.table_wise(rank=0) for name in r.FEATURES}).train()
        net.tables.embedding_bags["item"].weight.data[-1] = torch.nan  # no sweep has reached this row
        del net
        gc.collect()

    assert roots(watched(freed_with_nan)) == [("error", "step.non-finite", ITEM)]
    assert roots(watched(lambda: halved_from(None), light=True)) == []
    report = watched(lambda: halved_from(light.FIRST_UPDATES), light=True)
    assert roots(report) == [("error", "step.wrong-update", ITEM)]
    report = watched(tables_alone)  # without an optimizer of torch's, each backward pass is a step
    assert (report.verdict, report.findings, report.checks["step"].compared) == ("pass", [], r.STEPS * len(r.FEATURES))
    report = watched(unsharded)
    assert (report.verdict, report.findings) == ("pass", [])
    assert f"{USER}: FBGEMM's fused kernel" in skipped(report, "step")
