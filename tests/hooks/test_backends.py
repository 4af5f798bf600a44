"""A bare `init_process_group()`."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rig
from rig.hooks import process_groups
from rig.hooks.observer import Observer
from rig.patching import Patches
from rig.store.events import Connected
from tests.toys import Net, roots
from tests.watch.test_inside import train

REFUSAL = "NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead."


@pytest.fixture
def bare_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("torch._C._get_accelerator", lambda check=False: torch.device("cpu"))
    events = []
    with Patches() as stack:
        process_groups.install(stack, Observer(events.append).recorder, lambda rank, ranks: None)
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    yield events
    dist.destroy_process_group()


def test_the_connection_names_the_back_end(bare_group):
    assert [event.backend for event in bare_group if isinstance(event, Connected)] == ["gloo"]


@pytest.mark.parametrize(("backend", "code"), [("gloo", "run.crash"), ("nccl", "placement.needs-gloo")])
def test_the_back_end_that_torch_chose_is_named(backend, code, bare_group, tmp_path, monkeypatch):
    def refuse(step):
        raise RuntimeError(REFUSAL)

    monkeypatch.setitem(dist.Backend.default_device_backend_map, "cpu", backend)  # as on a machine with GPUs
    with pytest.raises(RuntimeError, match="NCCL"), rig.watch(out=tmp_path) as watch:
        train(DistributedDataParallel(Net()), after=refuse)
    assert (watch.report.run.backend, roots(watch.report)[0][1]) == (backend, code)
