"""Scripts that do more than train one model once."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rig
from tests.toys import Net, roots

DATA = TensorDataset(torch.arange(48).view(16, 3) % 30)


def train(model, epochs=(0,), after_epoch=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in epochs:
        sampler = DistributedSampler(DATA)
        sampler.set_epoch(epoch)
        model.train()
        for (ids,) in DataLoader(sampler.dataset, 4, sampler=sampler):
            optimizer.zero_grad()
            model(ids).square().mean().backward()
            optimizer.step()
        after_epoch()


def rank_zero_trains_first():
    net = Net(rows=100_000)
    if dist.get_rank() == 0:
        train(net, (7, 8))
    train(DDP(net), (0, 1))


def rank_zero_trains_last():
    train(DDP(net := Net()))
    if dist.get_rank() == 0:
        train(net, (1,))


def each_rank_goes_on_with_a_model_of_its_own():
    train(DDP(Net()))
    gc.collect()
    torch.manual_seed(dist.get_rank())
    train(Net(), (1,))


def one_epoch_for_each_of_two_models():
    for _ in range(2):
        train(DDP(Net()))


def evaluation_records_gradients():
    net, held_out = Net(), DataLoader(DATA, 4, sampler=DistributedSampler(DATA))
    train(DDP(net), (0, 1, 2), lambda: [net.eval()(ids) for (ids,) in held_out])


def a_new_sampler_in_each_epoch():
    train(DDP(Net()), (0, 0))


def ranks_part_after_rank_zero_trained_first():
    if dist.get_rank() == 0:
        train(Net(), (7,))
    gc.collect()
    train(DDP(net := Net()), (0, 1), lambda: net.head.bias.data.add_(dist.get_rank()))


EXPECTED = {
    rank_zero_trains_first: [],
    rank_zero_trains_last: [],
    each_rank_goes_on_with_a_model_of_its_own: [("warning", "step.unsynchronised", "table.weight")],
    one_epoch_for_each_of_two_models: [],
    evaluation_records_gradients: [],
    a_new_sampler_in_each_epoch: [("error", "data.repeated-shuffle", None)],
    ranks_part_after_rank_zero_trained_first: [("error", "step.weights-differ", "head.bias")],
}


@pytest.mark.distributed(device="cpu")
@pytest.mark.parametrize("script", EXPECTED, ids=lambda script: script.__name__)
def test_each_phase_is_judged_for_itself(script, tmp_path):
    gc.collect()
    with rig.watch(out=tmp_path) as watch:
        script()
    assert roots(watch.report) == EXPECTED[script], str(watch.report)
