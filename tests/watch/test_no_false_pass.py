"""A pass means that training ran to its end, that updates happened, and that what was asked for was compared."""

import gc
import re
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rig
from rig.report.codes import CODES
from tests.toys import Net, Toy, roots

TWO_RANKS = pytest.mark.distributed(world_size=2, device="cpu")
SCRIPT = """
import os, signal, threading, torch, torch.multiprocessing as mp
torch.set_num_threads(1)
table = torch.nn.EmbeddingBag(20, 4, sparse=True)
optimizer = torch.optim.SGD(table.parameters(), 0.1)
def train(rows=(1, 2, 3)):
    for row in rows:
        optimizer.zero_grad()
        table(torch.tensor([[row]])).sum().backward()
        optimizer.step()
def run(worker):
    worker.start()
    worker.join()
def launch(killed):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    train()
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)
fork = mp.get_context("fork").Process
"""
ENDINGS = {
    "thread": ("run(threading.Thread(target=train, args=[(1, 99)]))", 1, "gradient.id-out-of-range"),
    "exit": ("try: train((1, 99))\nfinally: os._exit(0)", 1, "gradient.id-out-of-range"),
    "early stop": ("train()\ntry: next(iter(()))\nfinally: os._exit(0)", 0, None),
    "forked worker": ("train()\nrun(fork(target=train))", 3, "run.not-checked"),
    "thread of the launcher": (
        "run(fork(target=launch, args=[False]))\nrun(threading.Thread(target=lambda: 1 / 0))",
        3,
        "run.not-checked",
    ),
    "launch that raises": (
        "for each in ([False], []): run(fork(target=launch, args=each))",
        3,
        "run.not-checked",
    ),
    "launch without a step": (
        "run(fork(target=launch, args=[False]))\noptimizer.step = lambda: None\nrun(fork(target=launch, args=[False]))",
        3,
        "run.nothing-compared",
    ),
    "killed launch": ("for killed in (True, False): run(fork(target=launch, args=[killed]))", 3, "run.killed"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_status_zero_alone_is_no_pass(name, watch, tmp_path):
    ending, status, code = ENDINGS[name]
    (tmp_path / "script.py").write_text(SCRIPT + ending)
    got, found = watch("script.py").outcome
    assert (got, [each[1] for each in found]) == (status, [code] if code else [])


@TWO_RANKS
@pytest.mark.parametrize(("drifts", "by_hand"), [(False, False), (True, False), (False, True), (True, True)])
def test_weights_that_are_written_after_each_step_are_compared_at_the_end(drifts, by_hand, rank, tmp_path):
    torch.manual_seed(0)  # from some weights, clearing row 0 follows its gradient, and so counts as an update
    with rig.watch(out=tmp_path) as watch:
        model = DistributedDataParallel(net := Net(rows=400_000))
        optimizer = torch.optim.SGD((net.head if by_hand else net).parameters(), 0.01)
        for step in range(2):
            model.zero_grad()
            model(torch.tensor([[step, 7 + rank]])).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                net.table.weight[0] = 0
                net.table.weight[-1] += drifts and rank
    differences = [each for each in roots(watch.report) if each[1] == "step.weights-differ"]
    assert differences == [("error" if by_hand else "warning", "step.weights-differ", "table.weight")] * drifts
    assert str(watch.report).startswith("PASS with 1 warning ") == (drifts != by_hand)


@TWO_RANKS
@pytest.mark.parametrize("flipped", [False, True])
def test_a_frozen_table_that_refers_to_its_module_is_read_as_it_is_freed(flipped, rank, tmp_path):

    def fit():
        net = Net()
        net.table.requires_grad_(False).weight.owner = net.table
        model, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.head.parameters(), 0.01)
        model(torch.tensor([[rank]])).sum().backward()
        net.table.weight.data.view(torch.int32)[-1, 0] ^= flipped and rank
        optimizer.step()
        return weakref.ref(net.table)

    with rig.watch(out=tmp_path) as watch:
        table = fit()
        gc.collect()
        dist.barrier()
        assert table() is None
    assert roots(watch.report) == [("error", "step.weights-differ", "table.weight")] * flipped


def test_the_summary_has_the_scripts_own_loss_steps_and_device(tmp_path):
    with rig.watch(out=tmp_path, virtual_gpus=1, require="gradient,step") as watch:
        model = torch.nn.Linear(4, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(4):
                out = model(torch.randn(8, 4).cuda()).mean(0)
                ((out - out.detach() + 1) / 4).backward()
            optimizer.step()
        model(torch.randn(8, 4).cuda())
        model.cpu()
    assert watch.report.exit_code == 0
    assert "loss: 1 -> 1 in 3 steps" in str(watch.report)
    assert watch.report.checks["placement"].skipped == []


@pytest.mark.parametrize(("strategy", "status"), [("ddp", 0), ("single", 3)])
def test_a_required_family_must_be_checked(strategy, status, run):
    report = run(Toy(), strategy=strategy, device="cpu", require=["reduction", "parity"])
    assert (report.exit_code, roots(report)) == (status, [("warning", "run.not-checked", None)] * bool(status))


@pytest.mark.parametrize(
    ("keys", "said"),
    [({"require": "paritty"}, "Did you mean 'parity'"), ({"require": "parity", "parity": False}, "off")],
)
def test_a_requirement_that_cannot_be_met_is_refused(keys, said, run):
    with pytest.raises(rig.UsageError, match=said):
        run(Toy(), **keys)


def test_a_reference_that_fails_gives_no_verdict(run):
    class BreaksTheReferences(Toy):
        def model(self):
            from rig.replay.step_comparison import StepComparison

            StepComparison.compare = lambda self: 1 / 0
            return super().model()

    report = run(BreaksTheReferences(), device="cpu")
    assert (report.exit_code, roots(report)) == (3, [("warning", "run.rig-failed", None)])


@pytest.mark.parametrize("kept", [False, True])
def test_a_second_model_that_never_trains_is_an_error(kept, tmp_path):
    def fit(discards):
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        net(torch.tensor([[1]])).sum().backward()
        if discards:
            optimizer.zero_grad()
        optimizer.step()
        return net if kept else None

    with rig.watch(out=tmp_path) as watch:
        _models = [fit(discards=False), fit(discards=True)]
    assert [each[:2] for each in roots(watch.report)] == [("error", "gradient.discarded")]


class EarlyStop(Exception):
    pass


def _fail(error):
    raise error


BREAKS = {
    "forward": lambda net, optimizer: net(torch.tensor([[10**9]])),
    "evaluation": lambda net, optimizer: torch.no_grad()(net)(torch.tensor([[10**9]])),
    "backward": lambda net, optimizer: torch.ones(2, requires_grad=True).backward(),
    "step": lambda net, optimizer: (optimizer.param_groups[0].update(lr="x"), optimizer.step()),
    "own code": lambda net, optimizer: _fail(OSError("no such shard")),
    "early stop": lambda net, optimizer: _fail(EarlyStop()),
}


@pytest.mark.parametrize("how", BREAKS)
@pytest.mark.parametrize("where", ["in the loop", "skipped batch", "after the loop"])
def test_an_exception_that_ends_the_loop_and_is_caught(how, where, tmp_path):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)

    def step():
        optimizer.param_groups[0]["lr"] = 0.01
        optimizer.zero_grad()
        net(torch.tensor([[1]])).sum().backward()
        optimizer.step()

    def train():
        for number in range(4):
            step()
            if number == 1 and where == "in the loop":
                BREAKS[how](net, optimizer)
            if number == (1 if how == "step" else 3) and where == "skipped batch":
                try:  # noqa: SIM105
                    BREAKS[how](net, optimizer)
                except Exception:
                    pass
        if where == "after the loop" and how != "step":
            BREAKS[how](net, optimizer)

    with rig.watch(out=tmp_path) as watch:
        try:
            train()
        except Exception:
            if how == "own code":
                traceback.print_exc()
    ended_early = where == "in the loop" and how != "early stop"
    assert watch.report.exit_code == 3 * ended_early
    assert ("warning", "run.ended-early", None) in roots(watch.report) or not ended_early


@pytest.mark.parametrize(("rate", "status"), [(1e-12, 3), (0.0, 0), (0.1, 0)])
@pytest.mark.parametrize("rows", [10, 100_000])
def test_updates_that_change_no_weight(rows, rate, status, tmp_path):
    net = nn.Embedding.from_pretrained(torch.ones(rows, 4), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(net.parameters(), rate)
    with rig.watch(out=tmp_path) as watch:
        net(torch.tensor([rows - 1])).sum().backward()
        optimizer.step()
    assert (watch.report.exit_code, roots(watch.report)) == (
        status,
        [("warning", "run.nothing-compared", None)] * bool(status),
    )


def _train(net, ids=(1, 2)):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for each in ids:
        optimizer.zero_grad()
        net(torch.tensor([[each]])).sum().backward()
        optimizer.step()


def test_a_loop_that_fails_in_an_executor(tmp_path):
    with rig.watch(out=tmp_path) as watch, ThreadPoolExecutor() as executor:
        executor.submit(_train, Net(), (1, "no id"))
    assert (watch.report.exit_code, roots(watch.report)) == (3, [("warning", "run.ended-early", None)])


def test_a_loop_that_fails_before_a_later_one_is_named(tmp_path):
    with rig.watch(out=tmp_path) as watch:
        for ids in ((1, 10**9), (1, 2)):
            try:
                _train(Net(), ids)
            except RuntimeError:
                continue
    assert [each.what for each in watch.report.checks["run"].skipped] == ["the work that exceptions cut short"]


def test_a_second_model_under_the_same_names_that_is_never_stepped(tmp_path):
    with rig.watch(out=tmp_path) as watch:
        _train(Net())
        (net := Net())(torch.tensor([[1]])).sum().backward()
    assert {each[1:] for each in roots(watch.report)} >= {("step.not-optimized", "head.bias")}
    assert net.head.bias.grad is not None


def test_export_and_function_transforms_work_under_the_hooks(tmp_path):
    net, inputs = nn.Sequential(nn.Linear(4, 1)), torch.randn(3, 4)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with rig.watch(out=tmp_path) as watch:
        (net(inputs).sum() + torch.func.vmap(torch.func.jacrev(net))(inputs).sum()).backward()
        optimizer.step()
        exported = torch.export.export(net, (inputs,), strict=True)
    assert torch.equal(exported.module()(inputs), net(inputs))
    assert (watch.report.verdict, roots(watch.report)) == ("pass", [])


def test_a_one_rank_run_that_crashes_gives_no_verdict(watch, tmp_path):
    ending = """
torch.distributed.init_process_group("gloo")
assert torch.distributed.get_world_size() > 1
table = torch.nn.parallel.DistributedDataParallel(table)
train([torch.distributed.get_rank()])
"""
    (tmp_path / "script.py").write_text(SCRIPT + ending)
    watched = watch("--parity", "--nproc-per-node", 2, "script.py")
    assert watched.outcome == (3, [("warning", "run.not-checked", None)])
    assert "failed: AssertionError" in watched.report.findings[0].message


def test_fixes_fit_a_watched_script():
    assert "multiply it by the world size" in CODES["parity.one-rank-differs"].fix
    assert not re.search(r"(device|dtype)=", CODES["run.not-emulated"].fix)


@TWO_RANKS
def test_updates_by_hand_after_a_checkpoint_is_loaded(rank, tmp_path):
    with rig.watch(out=tmp_path) as watch:
        _train(model := DistributedDataParallel(net := Net()), (1 + rank, 3))
        net.load_state_dict(net.state_dict())
        model.zero_grad()
        (net(torch.tensor([[1]])).sum() * (1 + rank)).backward()
        net.head.bias.data -= net.head.bias.grad
    assert roots(watch.report) == [("error", "step.gradients-differ", "head.bias")]


@TWO_RANKS
def test_equal_gradients_are_no_proof_of_a_reduction(tmp_path):
    torch.manual_seed(0)
    with rig.watch(out=tmp_path, require="reduction") as watch:
        _train(Net())
    assert (watch.report.exit_code, watch.report.checks["reduction"].status) == (3, "not_checked")
