"""A kernel's assert, imitated: the kernel returns, and from then on every read of a value and every copy raises."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rig.hooks.device_meter import DeviceMeter
from rig.hooks.host_copies import Transfers
from rig.hooks.observer import Observer
from rig.store.events import Restored, Started, Unchecked
from tests.checks.stored import ending, judged
from tests.toys import Net, Toy, my_rank, roots

ASSERT = "CUDA error: device-side assert triggered"


def fail_device(patch):
    def read(*_, **__):
        raise torch.AcceleratorError(ASSERT)

    patch.setattr(torch.Tensor, "tolist", read)
    patch.setattr(torch.Tensor, "item", read)
    patch.setattr(torch.Tensor, "copy_", read)


def assert_like_cuda(patch):
    def embedding_bag(ids, weight, *args, original=F.embedding_bag, **kwargs):
        if ids.max() >= len(weight):
            fail_device(patch)
        return original(ids % len(weight), weight, *args, **kwargs)

    patch.setattr(F, "embedding_bag", embedding_bag)


@pytest.fixture
def train(tmp_path):
    """Trains for four steps, with `fault` in the third. The script reads the loss from step `reads_from` on."""

    def train(fault, net=Net, reads_from=0):
        observer = Observer(train.events.append, DeviceMeter(), in_script=True)
        observer.recorder.tell(Started(torch="2.13.0", device=None, emulated=False))
        with pytest.MonkeyPatch.context() as patch, observer.installed():
            assert_like_cuda(patch)
            model = net()
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            try:
                for step in range(4):
                    optimizer.zero_grad()
                    loss = model(torch.tensor([[step, 29]])).sum()
                    if step == 2:
                        fault(model, patch)
                    loss.backward()
                    optimizer.step()
                    if step >= reads_from:
                        loss.item()
            except RuntimeError as error:
                status = 1
                observer.journal_crash(error)
            else:
                status = 0
                observer.journal_final()
                observer.journal_finish()
        return judged(tmp_path, [train.events], [ending(status)])

    train.events = []
    return train


@pytest.mark.parametrize("reads_from", [0, 3, 4], ids=["the script reads first", "the rig does", "only the rig does"])
def test_an_id_out_of_range_is_explained(train, reads_from):
    report = train(lambda net, _: net.table(input=torch.tensor([[3, 30]])), reads_from=reads_from)
    first = report.findings[0]
    assert (report.verdict, roots(report)) == ("fail", [("error", "gradient.id-out-of-range", "table.weight")])
    assert first.message.startswith("The id 30 is outside table.weight, whose rows are 0 to 29.")
    assert (first.step, first.where.partition(":")[0]) == (2, "test_device_failures.py")
    assert ASSERT in first.message


def test_an_invalid_sparse_tensor_and_the_events_from_the_host_are_saved(train):
    def fault(net, patch):
        torch.sparse_coo_tensor([[5]], [1.0], (3,), check_invariants=False)
        net.load_state_dict({}, strict=False)
        fail_device(patch)

    report = train(fault)
    assert roots(report) == [("error", "gradient.invalid-sparse", None)], str(report)
    assert [each.step for each in train.events if isinstance(each, Restored)] == [2]


def test_another_assert_is_a_crash_even_if_a_table_maps_large_ids_into_its_range(train):
    class Hashed(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids % self.num_embeddings)

    report = train(lambda _, patch: fail_device(patch), net=lambda: Hashed(5, 2))
    assert roots(report) == [("error", "run.crash", None)]


def test_a_transfer_that_fails_on_a_working_device_is_the_rigs_failure(train):
    def no_memory(*_, **__):
        raise torch.AcceleratorError("CUDA error: out of memory")

    report = train(lambda _, patch: patch.setattr(Transfers, "_take", no_memory))
    assert (report.verdict, {each.code for each in report.findings}) == ("incomplete", {"run.rig-failed"}), str(report)


def test_the_rank_that_lost_a_steps_events_is_not_said_to_have_skipped_it(run, monkeypatch):
    class BadId(Toy):
        def loss(self, model, batch):
            if self.step == 2 and my_rank() == 1:
                assert_like_cuda(pytest.MonkeyPatch())
                batch[0][0, 0] = 31
            return super().loss(model, batch)

        def train_step(self, model, optimizers, batch):
            loss = super().train_step(model, optimizers, batch)
            return loss if self.step == 3 else None

    monkeypatch.setenv("RIG_METER", "device")
    report = run(BadId(), device="virtual", parity=False)
    assert (roots(report), report.findings[0].ranks) == (
        [("error", "gradient.id-out-of-range", "table.weight")],
        [1],
    ), str(report)


@pytest.mark.filterwarnings("ignore")
def test_noting_ids_works_in_every_mode_and_stays_out_of_a_trace():
    events, ids = [], torch.tensor([[1, 2]])
    with Observer(events.append, DeviceMeter()).installed():
        table = nn.Embedding(3, 2)
        for mode in (torch.inference_mode, contextlib.nullcontext):
            with mode():
                table(ids)
        torch.func.grad(lambda scale: (table(ids) * scale).sum())(torch.ones(()))
        traced = torch.jit.trace(table, ids, check_trace=False)
    assert "aminmax" not in str(traced.graph)
    assert not [each for each in events if isinstance(each, Unchecked)]
