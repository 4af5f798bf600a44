"""Which devices an operation may mix, and where its result lands."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

SAME = "same device"


def on(device, *shape):
    return torch.ones(shape, device=device)


def ids(device):
    return torch.tensor([0, 1], device=device)


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def gradient(table, *inputs):
    table(*inputs).sum().backward()
    return table.weight.grad


def gradient_of_a_cpu_scalar():
    scale = torch.tensor(2.0, requires_grad=True)
    (on(0, 2) * scale).sum().backward()
    return scale.grad


def state(kind, key):
    table = nn.Embedding(2, 2, sparse=kind is torch.optim.SparseAdam).cuda()
    optimizer = kind(table.parameters())
    gradient(table, ids(0))
    optimizer.step()
    return optimizer.state[table.weight][key]


def packed(lengths):
    return nn.utils.rnn.pack_padded_sequence(on(0, 2, 1, 1), lengths)


ALLOWED = {
    "a CPU scalar": (lambda: torch.tensor(2.0) * on(0, 2), "cuda:0"),
    "its gradient": (gradient_of_a_cpu_scalar, "cpu"),
    "CPU indices": (lambda: on(0, 2)[ids("cpu")], "cuda:0"),
    "a CPU mask": (lambda: on(0, 2)[torch.tensor([True, False])], "cuda:0"),
    "copy_": (lambda: on("cpu", 2).copy_(on(0, 2)), "cpu"),
    "type_as": (lambda: on("cpu", 2).type_as(on(0, 1)), "cuda:0"),
    "new_tensor": (lambda: on(0, 2).new_tensor([1.0]), "cuda:0"),
    "a list of scalars": (lambda: torch.tensor([on(0), on(0)]), "cpu"),
    "COO indices follow the values": (lambda: torch.sparse_coo_tensor(ids("cpu")[None], on(0, 2))._indices(), "cuda:0"),
    "CSR pointers": (lambda: on("cpu", 2, 2).to_sparse_csr().cuda().crow_indices(), "cuda:0"),
    "a sparse product": (lambda: torch.sparse.mm(on(0, 2, 2).to_sparse(), on(0, 2, 2)), "cuda:0"),
    "a sparse gradient": (lambda: gradient(nn.Embedding(2, 2, sparse=True).cuda(), ids(0))._indices(), "cuda:0"),
    "empty bags": (lambda: gradient(nn.EmbeddingBag(2, 2, sparse=True).cuda(), ids(0)[:0], ids(0) * 0), "cuda:0"),
    "SparseAdam's moments": (lambda: state(torch.optim.SparseAdam, "exp_avg"), "cuda:0"),
    "Adam's counter": (lambda: state(torch.optim.Adam, "step"), "cpu"),
    "packed data": (lambda: packed([2]).data, "cuda:0"),
    "packed sizes": (lambda: packed([2]).batch_sizes, "cpu"),
    "torch.load": (lambda: reloaded(on(0, 2, 2).to_sparse()), "cuda:0"),
    "map_location": (lambda: reloaded(on(0, 2), map_location="cpu"), "cpu"),
    "a legacy type": (lambda: on("cpu", 2).type(torch.cuda.LongTensor), "cuda:0"),
}
REFUSED = {
    "add": (lambda: on("cpu", 2) + on(0, 2), "found at least two devices, cuda:0 and cpu!"),
    "into a CPU scalar": (lambda: torch.tensor(1.0).add_(on(0)), SAME),
    "mm": (lambda: on(0, 2, 2).mm(on("cpu", 2, 2)), SAME),
    "cat": (lambda: torch.cat([on(0, 2), on("cpu", 2)]), SAME),
    "embedding": (lambda: F.embedding(ids("cpu"), on(0, 2, 2)), SAME),
    "offsets": (lambda: F.embedding_bag(ids(0), on(0, 2, 2), ids("cpu")), SAME),
    "a sparse product": (lambda: torch.sparse.mm(on("cpu", 2, 2).to_sparse(), on(0, 2, 2)), SAME),
    "GPU indices": (lambda: on("cpu", 2)[ids(0)], r"same device as the indexed tensor \(cpu\)"),
    "numpy": (lambda: on(0, 2).numpy(), "can't convert cuda:0 device type tensor to numpy"),
    "a gradient": (lambda: setattr(on(0, 2), "grad", on("cpu", 2)), "gradient with device type 'cpu'"),
    "pinning": (lambda: on(0, 2).pin_memory(), "cannot pin 'torch.cuda.FloatTensor'"),
    "lengths": (lambda: packed(ids(0)[1:]), "should be a 1D CPU int64 tensor"),
    "a generator": (lambda: on(0, 2).normal_(generator=torch.Generator()), "Expected a 'cuda' device type"),
    "reduce=": (lambda: torch.sparse.mm(on(0, 2, 2).to_sparse_csr(), on(0, 2, 2), "amax"), "'SparseCsrCUDA' backend"),
    "histogram": (lambda: torch.histogram(on(0, 2), 2), "'CUDA' backend"),
}
REFUSED_BETWEEN_GPUS = {
    "add": lambda: on(0, 2) + on(1, 2),
    "a scalar": lambda: on(0) + on(1, 2),
    "mm": lambda: on(0, 2, 2).mm(on(1, 2, 2)),
    "embedding": lambda: F.embedding(ids(1), on(0, 2, 2)),
    "a sparse product": lambda: torch.sparse.mm(on(0, 2, 2).to_sparse(), on(1, 2, 2)),
}


@pytest.mark.parametrize("case", ALLOWED)
def test_where_a_result_lands(one_gpu, case):
    make, device = ALLOWED[case]
    assert str(make().device) == device


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_refused(one_gpu, case):
    call, message = REFUSED[case]
    with pytest.raises((RuntimeError, TypeError), match=message):
        call()


@pytest.mark.parametrize("case", REFUSED_BETWEEN_GPUS)
def test_two_gpus_do_not_mix(two_gpus, case):
    with pytest.raises(RuntimeError, match=SAME):
        REFUSED_BETWEEN_GPUS[case]()


def test_a_gradient_returns_to_its_own_gpu(two_gpus):
    weight = on(0, 2).requires_grad_()
    weight.to(1).square().sum().backward()
    assert (str(weight.grad.device), weight.grad.tolist()) == ("cuda:0", [2, 2])
