"""The hooks change nothing, keep nothing alive, and cannot break training."""

import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

from rig.hooks import updates
from rig.hooks.observer import Observer
from rig.store.events import FreeRows, Inventory, Unchecked, Updated
from tests.toys import Net, Toy


def train(model):
    optimizers = [torch.optim.SparseAdam(model[0].table.parameters()), torch.optim.Adam(model[0].head.parameters())]
    for _ in range(3):
        model.zero_grad()
        model(torch.randint(30, (8, 3))).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


def outcome():
    torch.manual_seed(0)
    model = train(nn.Sequential(Net(), nn.Dropout(0.5)))
    gradient = model[0].table.weight.grad
    return [*model.parameters(), gradient._indices(), gradient._values(), torch.get_rng_state()]


def test_training_is_bit_identical():
    events = []
    with Observer(events.append).installed():
        watched = outcome()
    assert all(map(torch.equal, watched, outcome()))
    assert sum(isinstance(event, Updated) for event in events) == 6


def test_what_the_hooks_have_read_can_still_be_resized():
    model, ids = nn.Sequential(Net()), torch.zeros(2, 3, dtype=torch.long)
    model.register_buffer("scale", torch.ones(1))  # as in quantization's observers
    with Observer(lambda event: None).installed():
        train(model)(ids).sum().backward()
    for tensor in (ids, model.scale, model[0].table.weight.detach(), model[0].head.weight.grad):
        tensor.untyped_storage().resize_(1 << 20)
        assert tensor.untyped_storage().nbytes() == 1 << 20


def test_no_model_is_kept_alive():
    with Observer(lambda event: None).installed():
        weight = weakref.ref(train(nn.Sequential(Net()))[0].table.weight)
        gc.collect()
        assert weight() is None


def test_no_parametrized_module_is_kept_alive_through_its_class():
    with Observer(lambda event: None, in_script=True).installed():
        model = nn.Sequential(Net())
        head = weakref.ref(nn.utils.parametrizations.weight_norm(model[0].head))
        train(model).eval()(torch.zeros(2, 3, dtype=torch.long))
        del model
        gc.collect()
        gc.collect()  # the first frees the optimizers, whose weights are then read
        assert head() is None


@pytest.mark.parametrize("training", [True, False])
def test_the_exception_of_a_module_with_hooks_reaches_the_script(training):
    with Observer(lambda event: None, in_script=True).installed():
        table = nn.Embedding(4, 2, padding_idx=0).train(training)
        own = table.register_forward_hook(lambda *call: None)
        with pytest.raises(IndexError):
            table(torch.tensor([9]))
        assert list(table._forward_hooks) == [own.id]


def test_a_model_from_to_empty_is_saved_without_the_rigs_classes():
    with Observer(lambda event: None, in_script=True).installed():
        model = nn.BatchNorm1d(2).to_empty(device="cpu")
        model(torch.ones(3, 2))
        assert type(model._buffers) is not dict
        saved = pickle.dumps(model)
    assert b"rig.hooks" not in saved
    assert list(pickle.loads(saved)._buffers) == list(model._buffers)


@pytest.mark.parametrize("put_back", [True, False])
def test_rows_whose_decay_is_rounded_away_do_not_count_as_put_back(put_back):
    torch.manual_seed(0)
    events = []
    with Observer(events.append, in_script=True).installed():
        table, ids = nn.Embedding(2000, 16), torch.arange(64)
        optimizer = torch.optim.SGD(table.parameters(), lr=0.1 if put_back else 3e-4, weight_decay=1e-4)
        first = table.weight.detach().clone()
        for _ in range(4):
            optimizer.zero_grad()
            table(ids).tanh().mean().backward()
            optimizer.step()
            if put_back:
                table.weight.data[4:] = first[4:]
    assert [event.free for event in events if isinstance(event, FreeRows)] == [4] * 3 * put_back


def test_everything_is_put_back():
    owners = (torch, torch.Tensor, torch.autograd, nn.Module, nn.DataParallel, torch.optim.Optimizer)

    def attributes():
        """But for the globals that a thread in a hooked function may still need."""
        named = ((name, each) for owner in owners for name, each in vars(owner).items() if "_rig_target" not in name)
        return [(name, each, each.__code__ if inspect.isfunction(each) else None) for name, each in named]

    outcome()
    before = attributes()
    with pytest.raises(KeyError), Observer(lambda event: None).installed():
        raise KeyError
    assert attributes() == before
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_failing_hook_leaves_training_alone(monkeypatch):
    monkeypatch.setattr(updates, "mismatch", lambda parameter, gradient: 1 / 0)
    events = []
    with Observer(events.append).installed():
        watched = outcome()
    assert all(map(torch.equal, watched, outcome()))
    assert {event.family for event in events if isinstance(event, Unchecked) and event.rig_failed} == {
        "step",
        "gradient",
    }


def test_a_failing_hook_makes_the_run_incomplete(run):
    class Saboteur(Toy):
        def after_backward(self):
            if self.step == 2:
                updates.Updated = None

    report = run(Saboteur())
    assert (report.verdict, report.checks["step"].status) == ("incomplete", "not_checked")


def test_names_have_no_wrapper_prefix_and_second_models_do_not_clash():
    events = []
    with Observer(events.append).installed():
        parts = nn.ModuleDict({"net": nn.DataParallel(Net())})
        parts["net"].module.extra = {"masks": [torch.ones(1)]}
        second = nn.ModuleDict({"net": Net()})
        for model in (parts["net"].module, second["net"]):
            model(torch.zeros(1, 1, dtype=torch.long, device=model.head.bias.device))
    names = [tensor.name for tensor in [event for event in events if isinstance(event, Inventory)][-1].tensors]
    assert names[:4] == ["net.table.weight", "net.head.weight", "net.head.bias", "net.extra['masks'][0]"]
    assert names[4] == "ModuleDict#2.net.table.weight"


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_still_builds_sparse_tensors():
    def build(indices, values):
        return torch.sparse_coo_tensor(indices, values, [2]).to_dense()

    with Observer(lambda event: None).installed():
        assert torch.jit.script(build)(torch.tensor([[1]]), torch.tensor([3.0])).tolist() == [0, 3]
