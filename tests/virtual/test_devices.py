import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from rig.virtual import NotEmulated, device_of, suspended

pytestmark = pytest.mark.usefixtures("gpus")


def on(device, *shape):
    return torch.ones(*shape, device=device)


def ids(device):
    return torch.tensor([0, 1], device=device)


def parts(tensor):
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


LANDS = [
    (lambda: on("cpu", 2).to("cuda:1", torch.half), "cuda:1"),
    (lambda: on("cpu", 2).to(on(2, 1)), "cuda:2"),
    (lambda: on("cpu", 2).to(device=torch.device(3), non_blocking=True), "cuda:3"),
    (lambda: on(1, 2).to(torch.half), "cuda:1"),
    (lambda: on(1, 2).cuda(), "cuda:0"),
    (lambda: on("cpu", 2).type_as(on(2, 1)), "cuda:2"),
    (lambda: on(1, 2).new_tensor([1.0]), "cuda:1"),
    (lambda: on(1, 2).new(3), "cuda:1"),
    (lambda: torch.zeros_like(on(1, 2), device="cpu"), "cpu"),
    (lambda: torch.tensor([on(1, ()), on(1, ())]), "cpu"),
    (lambda: torch.tensor(2.0) * on(1, 2), "cuda:1"),
    (lambda: on(1, 2)[ids("cpu")], "cuda:1"),
    (lambda: on("cpu", 2).copy_(on(1, 2)), "cpu"),
    (lambda: torch.sparse_coo_tensor(ids("cpu")[None], on(1, 2), check_invariants=True)._indices(), "cuda:1"),
    (lambda: torch._foreach_add([on(0, 2), on(1, 2)], [on(0, 2), on(1, 2)])[1], "cuda:1"),
    (lambda: nn.Linear(2, 2, device="meta").to_empty(device="cuda:1").weight, "cuda:1"),
    (lambda: nn.LazyLinear(2).cuda(1)(on(1, 3)), "cuda:1"),
    (lambda: nn.Linear(2, 2).to(on(2, 1)).weight, "cuda:2"),
    (lambda: torch.vmap(lambda row: row + torch.ones(2).to(row.device))(on(1, 3, 2)), "cuda:1"),
    (lambda: torch.func.grad(lambda x: x.to(2).sum())(on(1, 2)), "cuda:1"),
    (lambda: torch.nested.nested_tensor([on(1, 2), on(1, 3)], layout=torch.jagged).cos().values(), "cuda:1"),
    (lambda: copy.deepcopy(nn.Linear(2, 2).cuda(2)).weight, "cuda:2"),
    (lambda: copy.deepcopy(on(2, 0)), "cuda:2"),
    (lambda: pickle.loads(pickle.dumps(on(2, 2))), "cuda:2"),
    (lambda: reloaded(on(2, 2)), "cuda:2"),
    (lambda: reloaded(on(2, 2), map_location="cpu"), "cpu"),
    (lambda: reloaded(on("cpu", 2), map_location=torch.device("cuda:1")), "cuda:1"),
    (lambda: reloaded(on(2, 2), map_location={"cuda:2": "cuda:3"}), "cuda:3"),
    (lambda: reloaded(on(2, 2), map_location=lambda storage, _: storage), "cpu"),
    (lambda: reloaded(on(2, 2), map_location=lambda storage, _: storage.cuda(1)), "cuda:1"),
    (lambda: torch.cuda.LongTensor([1, 2]), "cuda:0"),
    (lambda: torch.cuda.FloatTensor(2, 3, device=2), "cuda:2"),
    (lambda: torch.cuda.sparse.FloatTensor(ids(1)[None], on(1, 2), (2,)), "cuda:1"),
    (lambda: on("cpu", 2).type(torch.cuda.LongTensor), "cuda:0"),
    (lambda: on(2, 2).type("torch.cuda.LongTensor"), "cuda:2"),
    (lambda: on(2, 2).type(torch.LongTensor), "cpu"),
]


@pytest.mark.parametrize(("make", "device"), LANDS)
def test_where_a_result_lands(make, device):
    result = make()
    assert device_of(result) == str(result.device) == device


REFUSED = [
    (lambda: on("cpu", 2) + on(1, 2), "found at least two devices, cuda:1 and cpu!"),
    (lambda: on(0, ()) + on(1, 2), "found at least two devices, cuda:0 and cuda:1!"),
    (lambda: on(0, 2, 2).mm(on(1, 2, 2)), "got mat2 is on cuda:1, different from other tensors on cuda:0"),
    (lambda: F.embedding(ids("cpu"), on(0, 2, 2)), "same device"),
    (lambda: torch.cat([on(0, 2), on(1, 2)]), "same device"),
    (lambda: torch.tensor(1.0).add_(on(0, ())), "same device"),
    (lambda: torch.from_numpy(np.ones(2)) * on(0, 2), "same device"),
    (lambda: torch.FloatTensor([1, 2]) * on(0, 2), "same device"),
    (lambda: on("cpu", 2)[ids(0)], r"same device as the indexed tensor \(cpu\)"),
    (lambda: on(0, 2).__setitem__(ids(0), on("cpu", 2)), "same device"),
    (lambda: torch._foreach_add([on(0, 2)], [on(1, 2)]), "same device"),
    (lambda: on(0, 2).numpy(), "can't convert cuda:0 device type tensor to numpy"),
    (lambda: np.asarray(on(0, 2)), "can't convert cuda:0 device type tensor to numpy"),
    (lambda: setattr(on(0, 2), "grad", on("cpu", 2)), "gradient with device type 'cpu'"),
    (lambda: on(0, 2).pin_memory(), "cannot pin 'torch.cuda.FloatTensor'"),
    (lambda: nn.utils.rnn.pack_padded_sequence(on(0, 2, 1, 1), ids(0)[1:]), "should be a 1D CPU int64 tensor"),
    (lambda: torch._ctc_loss(on(0, 3, 1, 3), ids(1)[None], [3], [2]), "same device"),
    (lambda: reloaded(on(0, 2), map_location="cuda:4"), r"device_count\(\) is 4"),
    (lambda: torch.sparse.mm(on(0, 2, 2).to_sparse_csr(), on(0, 2, 2), "amax"), "'SparseCsrCUDA' backend"),
    (lambda: torch.histogram(on(0, 2), 2), "'CUDA' backend"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED)
def test_what_cuda_refuses_is_refused(call, message):
    with pytest.raises((RuntimeError, TypeError), match=message) as caught:
        call()
    assert not isinstance(caught.value, NotEmulated)


def test_a_cpu_only_kernel_still_runs_on_the_cpu():
    assert torch.sparse.mm(torch.ones(2, 2).to_sparse_csr(), torch.ones(2, 2), "sum").sum() == 8


def test_a_limit_of_the_cpu_is_not_blamed_on_the_program():
    with pytest.raises(NotEmulated, match="_fused_dropout because it has no CPU kernel"):
        torch._fused_dropout(on(0, 2, 2), 0.5)
    with pytest.raises(NotEmulated, match="not implemented on the CPU"):
        torch.linalg.lu(on(0, 2, 2), pivot=False)
    with pytest.raises(NotEmulated, match="DLPack"):
        torch.from_dlpack(on(0, 2))


def test_every_layout_carries_its_device(sparse):
    moved = sparse.cuda(2)
    with suspended():
        assert {device_of(part) for part in [moved, *parts(moved)]} == {"cuda:2"}
        assert {device_of(part) for part in [sparse, *parts(sparse)]} == {"cpu"}
    for derived in (moved * 2, moved.clone(), reloaded(moved), moved.to_dense().to_sparse()):
        assert {device_of(part) for part in [derived, *parts(derived)]} == {"cuda:2"}
    assert torch.equal(moved.to_dense().cpu(), sparse.to_dense())
    with pytest.raises(RuntimeError, match="same device"):
        moved @ on(1, 4, 2)


def test_moving_a_module_leaves_a_csr_parameter_s_values_behind_as_on_real_gpus():
    module = nn.ParameterList([torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()]).cuda()
    assert [device_of(parts(parameter)[-1]) for parameter in module] == ["cuda:0", "cpu"]


@torch.inference_mode()
def test_inference_mode_has_the_same_rules():
    lstm = nn.LSTM(2, 2).cuda(1)
    assert device_of(lstm(nn.utils.rnn.pack_padded_sequence(on(1, 3, 1, 2), [2]))[0].data) == "cuda:1"
    assert device_of(on(1, 2, 2).view_as(on("cpu", 4))) == "cuda:1"
    with pytest.raises(RuntimeError, match="same device"):
        F.linear(on("cpu", 2), on(1, 2, 2))


def test_a_gpu_tensor_shares_no_memory_with_numpy():
    array = np.zeros(2, dtype=np.float32)
    torch.as_tensor(array, device="cuda").add_(1)
    torch.cuda.FloatTensor(array).add_(1)
    torch.from_numpy(array).cuda().add_(1)
    assert not array.any()


def test_moving_to_the_same_device_copies_only_on_request():
    tensor = on(1, 2)
    assert tensor.to("cuda:1") is tensor.cuda(1) is tensor
    assert tensor.to("cuda:1", copy=True).data_ptr() != tensor.data_ptr()


def test_a_tensor_names_its_device():
    tensor = on(1, 2)
    assert repr(tensor) == f"{tensor}" == "tensor([1., 1.], device='cuda:1')"
    assert (tensor.type(), tensor.cpu().type()) == ("torch.cuda.FloatTensor", "torch.FloatTensor")
    assert isinstance(tensor, torch.cuda.FloatTensor)
    assert not isinstance(tensor, torch.cuda.LongTensor)
    assert not isinstance(tensor.cpu(), torch.cuda.FloatTensor)


def test_the_default_device():
    torch.set_default_device("cuda:1")
    made = [torch.ones(2), torch.tensor([1]), nn.Linear(2, 2).weight, torch.ones(2, device="cpu")]
    assert list(map(device_of, made)) == ["cuda:1", "cuda:1", "cuda:1", "cpu"]
    with torch.device("meta"):
        assert torch.ones(2).is_meta
    assert str(torch.get_default_device()) == "cuda:1"
