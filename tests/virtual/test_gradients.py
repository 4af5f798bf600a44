import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rig.virtual import device_of, suspended

pytestmark = pytest.mark.usefixtures("gpus")


def leaf(device, *shape):
    return torch.ones(shape, device=device, requires_grad=True)


def grad_devices(tensors):
    with suspended():
        return [device_of(tensor.grad) for tensor in tensors]


def test_gradients_travel_back_across_devices():
    moved, copied, assigned, scale = leaf("cpu", 2), leaf(0, 2), leaf(2, 2), leaf("cpu", 3)
    seen = []
    moved.register_hook(lambda grad: seen.append((str(grad.device), device_of(grad))))
    for _ in range(2):
        buffer = torch.zeros(4, device=1)
        buffer[:2] = assigned
        buffer[2:].copy_(copied)
        ((buffer.sum() + moved.cuda(1).sum()) * scale.exp().sum()).backward()
    assert grad_devices([moved, copied, assigned, scale]) == ["cpu", "cuda:0", "cuda:2", "cpu"]
    assert seen == [("cpu", "cpu")] * 2


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("bags", [False, True])
def test_an_embedding_gradient_is_on_its_table_even_when_empty(count, sparse, bags):
    table = (nn.EmbeddingBag if bags else nn.Embedding)(4, 2, sparse=sparse).cuda(2)
    ids, offsets = torch.arange(count, device=2), torch.tensor([0], device=2)
    seen = []
    table.weight.register_post_accumulate_grad_hook(lambda weight: seen.extend(grad_devices([weight])))
    for _ in range(2):
        (table(ids, offsets) if bags else table(ids)).sum().backward()
    assert seen == ["cuda:2"] * 2
    if sparse:
        with suspended():
            assert device_of(table.weight.grad._indices()) == "cuda:2"


def test_a_backward_function_is_checked_and_has_its_device_current():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor, device):
            ctx.device = device
            return tensor.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.ones(2, device=ctx.device), None

    Scale.apply(leaf(2, 2), "cuda").sum().backward()
    with pytest.raises(RuntimeError, match="cuda:2 and cuda:0"):
        Scale.apply(leaf(2, 2), "cuda:0").sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(reentrant):
    tensor = leaf(1, 64)
    output = checkpoint(lambda x: F.dropout(x * torch.ones(64, device=x.device)), tensor, use_reentrant=reentrant)
    output.sum().backward()
    assert torch.equal(tensor.grad, output)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_activations_saved_on_the_cpu_come_back(pin_memory):
    tensor = leaf(1, 2)
    with torch.autograd.graph.save_on_cpu(pin_memory):
        loss = (tensor.exp() * tensor * 2).sum()
    loss.backward()
    assert grad_devices([tensor]) == ["cuda:1"]


def test_packed_sequences_and_ctc_keep_their_lengths_on_the_cpu():
    lstm, lengths = nn.LSTM(2, 3).cuda(1), torch.tensor([3, 4])
    packed = nn.utils.rnn.pack_padded_sequence(leaf(1, 4, 2, 2), lengths, enforce_sorted=False)
    padded, lengths = nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])
    assert (device_of(packed.batch_sizes), device_of(lengths)) == ("cpu", "cpu")
    F.ctc_loss(padded.log_softmax(2), torch.tensor([1, 2]), lengths, torch.tensor([1, 1])).backward()
    assert set(grad_devices(lstm.parameters())) == {"cuda:1"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
        (torch.optim.Adam, {}),
        (torch.optim.Adam, {"foreach": False}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.Adagrad, {}),
        (torch.optim.RMSprop, {}),
        (torch.optim.NAdam, {}),
    ],
)
def test_optimizers_over_two_devices_match_the_cpu(kind, options):
    def train(layers, devices):
        optimizer = kind(layers.parameters(), lr=0.1, **options)
        for _ in range(2):
            optimizer.zero_grad()
            layers[1](layers[0](torch.ones(2, device=devices[0])).to(devices[1])).square().sum().backward()
            nn.utils.clip_grad_norm_(layers.parameters(), 0.5)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return [parameter.cpu() for parameter in layers.parameters()]

    plain = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    split = nn.ModuleList(copy.deepcopy(layer).cuda(device) for layer, device in zip(plain, [1, 2], strict=True))
    torch.testing.assert_close(train(split, [1, 2]), train(plain, ["cpu", "cpu"]))


def test_optimizer_state_left_on_the_cpu_is_refused():
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adagrad(layer.parameters())
    layer.cuda()(torch.ones(2).cuda()).sum().backward()
    with pytest.raises(RuntimeError, match="same device"):
        optimizer.step()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_the_scaler_steps_and_skips_with_sparse_gradients(kind):
    table, head = nn.Embedding(4, 2, sparse=True).cuda(1), nn.Linear(2, 1).cuda(1)
    optimizer, scaler = kind(table.parameters(), lr=0.1), torch.amp.GradScaler(init_scale=4)
    changed = []
    for factor in (1, float("inf")):
        before = table.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = head(table(torch.tensor([1, 1], device=1))).float().sum() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(before, table.weight))
    assert (changed, scaler.get_scale()) == ([True, False], 2)


MODULES = [
    (lambda: nn.Conv3d(2, 2, 2), (2, 2, 3, 3, 3)),
    (lambda: nn.BatchNorm1d(3), (4, 3)),
    (lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (2, 3, 4)),
    (lambda: nn.GRU(3, 2, 2, bidirectional=True), (4, 2, 3)),
    (lambda: nn.LSTM(3, 2), (4, 2, 3)),
    (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (3, 2, 4)),
    (lambda: nn.Sequential(nn.ConvTranspose2d(2, 4, 2), nn.PixelShuffle(2), nn.MaxPool2d(2)), (1, 2, 3, 3)),
    (lambda: nn.Sequential(nn.PReLU(), nn.Upsample(scale_factor=2), nn.GroupNorm(1, 2)), (1, 2, 3)),
    (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), (2, 3)),
]
OPERATIONS = [
    *(torch.det, torch.trace, torch.diag, torch.median, torch.prod, torch.matrix_exp, torch.cov, torch.linalg.svdvals),
    lambda x: x.cumprod(0).topk(2).values.sort().values,
    lambda x: x[x > 0].repeat_interleave(2).roll(1),
    lambda x: x[[0, 2], 1:].masked_fill(x[:2, 1:] > 0, 0).quantile(0.5),
    lambda x: torch.where(x > 0, x, 0.0).clamp(max=torch.tensor(0.5, device=x.device)),
    lambda x: F.cross_entropy(x, x.argmax(1), label_smoothing=0.1),
    lambda x: torch.sparse.mm(x.relu().to_sparse(), x),
    lambda x: torch.sparse.mm(x.detach().relu().to_sparse_csr(), x),
    lambda x: torch.sparse.sum(torch.sparse.softmax(x.to_sparse(), 1) * x.to_sparse(), 0).to_dense(),
    lambda x: torch.sparse.mm(x.to_sparse(), x.to_sparse().t()).coalesce().values(),
    lambda x: x.scatter_reduce(0, x.argsort(0), x, "mean"),
    lambda x: torch.distributions.Normal(x, 1.0).log_prob(x.flip(0)),
]


@pytest.mark.parametrize(("make", "shape"), MODULES + [(lambda op=op: op, (3, 3)) for op in OPERATIONS])
def test_healthy_code_gives_the_cpu_s_gradients(make, shape):
    def gradient(function, tensor):
        output = function(tensor.requires_grad_())
        output = output[0] if isinstance(output, tuple) else output
        assert output.device == tensor.device
        output.sin().sum().backward()
        assert grad_devices([tensor]) == [device_of(tensor)]
        return tensor.grad.cpu()

    torch.manual_seed(0)
    function, tensor = make(), torch.randn(shape)
    moved = copy.deepcopy(function).cuda(1) if isinstance(function, nn.Module) else function
    torch.testing.assert_close(gradient(moved, tensor.cuda(1)), gradient(function, tensor))
