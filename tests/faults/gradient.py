import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from tests.faults.cases import fault
from tests.toys import Net, Toy, TwoOptimizers, my_rank


class PaddingNet(Net):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def mix(self, x):
        part = x[:, :3].tanh()
        if self.fixed:
            return nn.functional.pad(part, (0, 1))
        part.data = nn.functional.pad(part.data, (0, 1))
        return part


@fault("gradient.activation-resized", "PaddingNet", says="[12, 3] to [12, 4]", strategy="dp")
@fault("gradient.activation-resized", "PaddingNet", strategy="ddp")
class PaddedThroughData(Toy):
    def model(self):
        return PaddingNet(self.fixed)


@fault("gradient.mismatch", "head.weight", says="shape [1, 1] against [1, 4]", strategy="single")
class BroadcastGradient(Toy):
    def after_backward(self):
        mean = self.net.head.weight.grad.mean(1, keepdim=True)
        self.net.head.weight.grad.data = mean.expand(1, 4).clone() if self.fixed else mean


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fixed):
        ctx.fixed = fixed
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return (gradient / 2 if ctx.fixed else gradient.t() / 2), None


@fault("gradient.mismatch", None, says="invalid gradient", strategy="single")
class TransposedBackward(Toy):
    def model(self):
        model = Net()
        model.mix = lambda x: Halve.apply(x, self.fixed)
        return model


def unsorted(fixed):
    indices = torch.tensor([[2, 0, 1, 3], [1, 2, 0, 3]])
    return torch.sparse_coo_tensor(indices, torch.ones(4), (4, 4), is_coalesced=not fixed).coalesce()


@fault("gradient.invalid-sparse", "adj", says="marked coalesced", attributes={"kept": "coo"})
@fault("gradient.invalid-sparse", "adj", says="row pointers", attributes={"kept": "csr"})
@fault("gradient.invalid-sparse", None, says="[2, 1] comes before [0, 2]", attributes={"kept": None})
class FalselyCoalesced(Toy):
    def model(self):
        model = Net()
        if self.kept == "coo":
            model.adj = unsorted(self.fixed)
        elif self.kept == "csr":
            pointers = [0, 1, 2, 3, 4] if self.fixed else [0, 2, 1, 3, 4]
            model.adj = torch.sparse_csr_tensor(pointers, [0, 1, 2, 3], torch.ones(4), (4, 4))
        else:
            model.mix = lambda x: x @ unsorted(self.fixed).to_dense().to(x.device)
        return model


@fault("gradient.invalid-sparse", "table.weight", says="in its gradient", strategy="single")
class GradientFalselyCoalesced(Toy):
    def after_backward(self):
        gradient = self.net.table.weight.grad
        self.net.table.weight.grad = gradient.coalesce() if self.fixed else gradient._coalesced_(True)


@fault("gradient.id-out-of-range", "table.weight", says="0 to 19", strategy="dp")
class TableTooSmall(Toy):
    def model(self):
        return Net(rows=30 if self.fixed else 20)


@fault("gradient.non-finite", "table.weight")
class RootOfZero(Toy):
    def loss(self, model, batch):
        output = model(batch[0])
        gap = (output - output.detach()).square() + (1e-8 if self.fixed else 0)
        return (output - batch[1]).square().mean() + gap.sqrt().mean()


@fault("gradient.stale", "table.weight", strategy="single")
@fault("gradient.stale", "table.weight", strategy="ddp")
class NeverZeroed(TwoOptimizers):
    def zero(self, optimizers):
        super().zero(optimizers if self.fixed else optimizers[1:])


@fault("gradient.unreached", "spare.weight", strategy="single")
@fault("gradient.all-zero", "spare.weight", strategy="dp")
@fault("gradient.unreached", "spare.weight", severity="error", remedy="Under DDP")
class UnusedLayer(Toy):
    def model(self):
        model = Net()
        model.spare = nn.Linear(4, 4, bias=False).requires_grad_(not self.fixed)
        return model


class BranchNet(Net):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def forward(self, ids, use):
        x = self.table(ids)
        if use.any():
            x = x + self.extra(ids[:, 0])
        return self.head(x)


@fault("gradient.unreached", "extra.weight", severity="error", remedy="Under DDP")
class SometimesUnusedLayer(Toy):
    def model(self):
        return BranchNet(nn.Embedding(30, 4))

    def wrap(self, model):
        return super().wrap(model, find_unused_parameters=self.fixed)

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0], torch.tensor(self.step != 1)), batch[1])


@fault("gradient.sparse-unused", "extra.weight", attributes={"find": True}, strategy="ddp")
@fault("gradient.sparse-unused", "extra.weight", attributes={"find": False}, strategy="ddp")
@fault("gradient.sparse-unused", "extra.weight", attributes={"find": False, "rank": 0}, strategy="ddp")
# The branch is taken by chunk, so parity would rightly add that one GPU trains otherwise.
@fault(
    "gradient.sparse-unused",
    "extra.weight",
    severity="warning",
    attributes={"find": False},
    strategy="dp",
    parity=False,
)
class SkippedTable(Toy):
    rank = 1

    def model(self):
        return BranchNet(nn.Embedding(30, 4, sparse=True))

    def wrap(self, model):
        return super().wrap(model, find_unused_parameters=self.find)

    def loss(self, model, batch):
        ids, target = batch
        use = torch.ones(len(ids), dtype=torch.bool)
        if self.step == 1 and not self.fixed:
            use[0 if my_rank() == self.rank else 12 :] = False
        return nn.functional.mse_loss(model(ids, use), target)


@fault("gradient.sparse-unused", "extra.weight", says="Replica 1", attributes={"find": False}, strategy="dp")
class SkippedTableUnderSparseAdam(SkippedTable):
    def optimizer(self, model):
        tables = [model.table.weight, model.extra.weight]
        return [torch.optim.SparseAdam(tables), torch.optim.Adam(model.head.parameters())]


class TiedNet(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.words, self.decoder = nn.Embedding(30, 4, sparse=sparse), nn.Linear(4, 30)
        self.decoder.weight = self.words.weight

    def forward(self, ids):
        return self.decoder(self.words(ids).mean(1)).mean(1, keepdim=True)


@fault("gradient.turned-dense", "words.weight", says="tied to decoder.weight", strategy="single")
@fault("gradient.turned-dense", "words.weight", severity="error", says="tied to decoder.weight", strategy="ddp")
class TiedTable(Toy):
    def model(self):
        return TiedNet(sparse=not self.fixed)


class WrongOptimizer(Toy):
    def optimizer(self, model):
        kind, options = getattr(torch.optim, self.by), {"weight_decay": 0.1} if self.by in ("SGD", "Adagrad") else {}
        if not self.fixed:
            return kind(model.parameters(), lr=0.01, **options)
        lazy = kind if options else torch.optim.SparseAdam
        return [lazy(model.table.parameters(), lr=0.01), torch.optim.Adam(model.head.parameters())]


for by in ("Adam", "SGD", "Adagrad"):
    fault("gradient.sparse-unsupported", "table.weight", says=by, attributes={"by": by})(WrongOptimizer)
fault("gradient.dense-unsupported", "head.weight", attributes={"by": "SparseAdam"})(WrongOptimizer)


def clips_sparse_norms():
    table = nn.Embedding(2, 2, sparse=True)
    table(torch.tensor([0])).sum().backward()
    try:
        nn.utils.clip_grad_norm_(table.parameters(), 0.1)
    except NotImplementedError:
        return False
    return True


@fault("gradient.sparse-clipping", "table.weight", attributes={"by": "norm"}, gone=clips_sparse_norms)
@fault("gradient.sparse-clipping", "table.weight", attributes={"by": "value"}, strategy="dp")
class Clipping(Toy):
    def after_backward(self):
        parameters = list(self.net.parameters())
        if not self.fixed:
            getattr(nn.utils, f"clip_grad_{self.by}_")(parameters, 0.1)
            return
        self.net.table.weight.grad = self.net.table.weight.grad.coalesce()
        values = [p.grad.values() if p.grad.is_sparse else p.grad for p in parameters]
        scale = (0.1 / nn.utils.get_total_norm(values)).clamp(max=1)
        for each in values:
            each.mul_(scale) if self.by == "norm" else each.clamp_(-0.1, 0.1)


@fault("gradient.half-sparse", "table.weight", says="is in fp16", dtype="fp16", fixed_keys={"autocast": True})
class HalfTable(Toy):
    pass


@fault("gradient.half-sparse", "table.weight", says="compression hook")
class CompressedTable(Toy):
    def wrap(self, model):
        wrapped = super().wrap(model)
        if not self.fixed:
            wrapped.register_comm_hook(None, fp16_compress_hook)
        return wrapped


@fault("gradient.join-sparse", "table.weight", attributes={"by": "two batches"}, steps=1)
@fault("gradient.join-sparse", "table.weight", attributes={"by": "dense"}, steps=1)
class EarlyJoin(Toy):
    def model(self):
        return Net(sparse=not (self.fixed and self.by == "dense"))

    def train_step(self, model, optimizers, batch):
        fewest = 2 if self.fixed and self.by == "two batches" else 1
        with model.join():
            for _ in range(fewest if my_rank() else 4):
                loss = super().train_step(model, optimizers, batch)
        return loss


class GatedNet(Net):
    def __init__(self, gate):
        super().__init__()
        self.gate, self.shift = gate, nn.Parameter(torch.ones(4))

    def mix(self, x):
        return x + self.gate * self.shift


@fault("gradient.all-zero", "shift")
class ShutGate(Toy):
    def model(self):
        return GatedNet(1 if self.fixed else 0)
