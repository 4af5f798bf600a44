import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.faults.cases import fault
from tests.toys import LAYOUTS, Net, Toy, my_rank, sparse

MATRIX = torch.eye(4) + torch.eye(4).roll(1, 0)


class AttributeNet(Net):
    def __init__(self, fixed, layout):
        super().__init__()
        self.fixed, self.adj = fixed, sparse(MATRIX, layout)

    def mix(self, x):
        if self.fixed:
            return x @ self.adj.to(x.device, x.dtype).to_dense()
        return x @ self.adj.to_dense()


class Attribute(Toy):
    def model(self):
        return AttributeNet(self.fixed, self.layout)


for layout, strategy in zip(LAYOUTS, ["single", "dp", "ddp"] * 2, strict=True):
    fault("placement.unregistered-tensor", "adj", says="on cpu", attributes={"layout": layout}, strategy=strategy)(
        Attribute
    )
fault("placement.unregistered-tensor", "adj", says="float32", attributes={"layout": "coo"}, device="cpu", dtype="bf16")(
    Attribute
)


class ContainerNet(Net):
    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.graphs = fixed, {"all": [MATRIX.to_sparse().cuda()]}

    def mix(self, x):
        for graph in self.graphs["all"]:
            flipped = (graph.to(x.device, x.dtype) if self.fixed else graph).t()
            x = torch.sparse.mm(flipped, x.t()).t()
        return x


@fault("placement.unregistered-tensor", "graphs['all'][0]", says="cuda:0", strategy="dp", world_size=3)
class AttributeInContainer(Toy):
    def model(self):
        return ContainerNet(self.fixed)


class ListNet(Net):
    def __init__(self, fixed):
        super().__init__()
        self.layers = (nn.ModuleList if fixed else list)([nn.Linear(4, 4)])

    def mix(self, x):
        return self.layers[0](x)


@fault("placement.unregistered-tensor", "layers[0].weight", remedy="If it is trained", strategy="single")
class ModulesInList(Toy):
    def model(self):
        return ListNet(self.fixed)


class OffsetNet(Net):
    """The attribute is moved as it should be, and must not get the blame."""

    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.scale = fixed, torch.ones(4).cuda(0)

    def mix(self, x):
        shift = torch.ones(4, device=x.device if self.fixed else "cuda:0")
        return x * self.scale.to(x.device) + shift


@fault("placement.wrong-device", "shift", says="cuda:0", strategy="dp")
@fault("placement.wrong-device", "shift", says="cuda:1", strategy="ddp")
class FixedDevice(Toy):
    def model(self):
        return OffsetNet(self.fixed)


@fault("placement.optimizer-state", "table.weight", says="sum", strategy="single")
class StateLeftBehind(Toy):
    def optimizer(self, model):
        if not self.fixed:
            model.cpu()
        optimizer = torch.optim.Adagrad(model.table.parameters())
        model.cuda()
        return [optimizer, torch.optim.Adam(model.head.parameters())]


class ProductNet(nn.Module):
    def __init__(self):
        super().__init__()
        adj = (torch.rand(6, 12) + 0.1).to_sparse()
        self.register_buffer("indices", adj.indices())
        self.register_buffer("values", adj.values())
        self.head = nn.Linear(2, 1)

    def forward(self, x):
        adj = torch.sparse_coo_tensor(self.indices, self.values, (6, 12))
        if x.dim() == 3:
            return self.head(torch.stack([torch.sparse.mm(adj, each) for each in x]))
        return self.head(torch.sparse.mm(adj, x))


@fault("placement.split-operand", "adj", says="[12, 2]", strategy="dp", world_size=3)
class SplitByDataParallel(Toy):
    def model(self):
        return ProductNet()

    def batch(self, step, rank, world_size):
        return torch.linspace(0, 0.1, 6 * 12 * 2).view(6, 12, 2) if self.fixed else torch.ones(12, 2)

    def loss(self, model, batch):
        return model(batch).square().mean()


@fault("placement.split-operand", "adj", remedy="Under DDP", says="4 rows", strategy="ddp", world_size=3)
class SplitByRank(SplitByDataParallel):
    def batch(self, step, rank, world_size):
        return torch.linspace(0, 0.1, 24).view(12, 2), rank, world_size

    def loss(self, model, batch):
        x, rank, world_size = batch
        rows = model(x).chunk(world_size)[rank] if self.fixed else model(x.chunk(world_size)[rank])
        return rows.square().mean()


class BagsNet(Net):
    def forward(self, ids, offsets):
        return self.head(self.table(ids, offsets))


@fault("placement.split-offsets", "table.weight", strategy="dp")
class SplitOffsets(Toy):
    def model(self):
        return BagsNet()

    def loss(self, model, batch):
        ids, target = batch
        return nn.functional.mse_loss(model(ids.flatten(), torch.arange(len(ids), device=ids.device) * 3), target)

    def scatter(self, inputs, n):
        ids, offsets = inputs
        shares = zip(ids.chunk(n), offsets.chunk(n), strict=True)
        return [(own, starts - starts[0]) for own, starts in shares] if self.fixed else None


class HeldNet(Net):
    def __init__(self, layout, held):
        super().__init__()
        self.held, matrix = held, MATRIX.to_sparse()
        if held == "buffer":
            self.register_buffer("adj", sparse(MATRIX, layout))
        elif held in ("parameter", "frozen"):
            self.adj = nn.Parameter(sparse(MATRIX, layout), requires_grad=held == "parameter")
        else:
            self.register_buffer("indices", matrix.indices())
            if held == "dense buffers":
                self.register_buffer("values", matrix.values())
            else:
                self.values = nn.Parameter(matrix.values().clone())

    def mix(self, x):
        adj = self.adj if "dense" not in self.held else torch.sparse_coo_tensor(self.indices, self.values, (4, 4))
        return x @ adj.to_dense()


class SparseBuffer(Toy):
    def model(self):
        if self.fixed and self.by == "dense buffers":
            return HeldNet(self.layout, "dense buffers")
        model = HeldNet(self.layout, "buffer")
        if self.fixed:
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["adj"])
        return model


class SparseParameter(Toy):
    def model(self):
        return HeldNet(self.layout, "dense parameter" if self.fixed else self.held)

    def optimizer(self, model):
        rest = [parameter for name, parameter in model.named_parameters() if "table" not in name]
        return [torch.optim.SparseAdam(model.table.parameters()), getattr(torch.optim, self.by)(rest, lr=0.01)]


for layout in LAYOUTS:
    fault("placement.sparse-buffer", "adj", remedy="Under DDP", attributes={"layout": layout, "by": "ignoring"})(
        SparseBuffer
    )
for layout in ("csr", "csc", "bsr", "bsc"):
    fault("placement.sparse-buffer", "adj", attributes={"layout": layout, "by": "dense buffers"}, strategy="dp")(
        SparseBuffer
    )
fault("placement.sparse-buffer", "adj", remedy="Under DDP", attributes={"layout": "coo", "by": "dense buffers"})(
    SparseBuffer
)
for layout, held, by, keys in [
    ("coo", "parameter", "SGD", {"strategy": "ddp"}),
    ("hybrid", "frozen", "SGD", {"strategy": "ddp"}),
    ("csr", "parameter", "SGD", {"strategy": "ddp", "device": "cpu"}),
    ("coo", "parameter", "SGD", {"strategy": "dp"}),
    ("csr", "parameter", "SGD", {"strategy": "dp"}),
    ("coo", "parameter", "Adagrad", {"strategy": "single"}),
    ("csr", "parameter", "Adam", {"strategy": "single", "device": "cpu"}),
    ("bsc", "parameter", "SGD", {"strategy": "single", "device": "cpu"}),
]:
    attributes = {"layout": layout, "held": held, "by": by}
    fault("placement.sparse-parameter", "adj", attributes=attributes, **keys)(SparseParameter)


class SparseEndsNet(nn.Module):
    def __init__(self, sparse_output):
        super().__init__()
        self.sparse_output, self.weight = sparse_output, nn.Parameter(torch.ones(3, 1))

    def forward(self, x):
        y = torch.sparse.mm(x.to_sparse(), self.weight)
        return y.to_sparse() if self.sparse_output else y


@fault("placement.sparse-input", "features", says="COO input", attributes={"end": "input"}, strategy="dp")
@fault("placement.sparse-input", "output", says="COO output", attributes={"end": "output"}, strategy="dp")
class SparseEnds(Toy):
    def model(self):
        return SparseEndsNet(self.end == "output" and not self.fixed)

    def loss(self, model, batch):
        features = batch[0] / 30
        if self.end == "input" and not self.fixed:
            features = features.to_sparse()
        return model(features).to_dense().square().mean()


@fault("placement.needs-gloo", "table.weight", severity="error", backend="nccl", fixed_keys={"backend": "gloo"})
class SparseOverNccl(Toy):
    pass


@fault("placement.needs-gloo", "table.weight", severity="error", backend="nccl")
class SparseOverNcclMadeDense(Toy):
    def model(self):
        return Net(sparse=not self.fixed)


@fault("placement.operands-differ", "adj", says="rank 2", attributes={"by": "same data"}, world_size=3)
@fault("placement.operands-differ", "adj", attributes={"by": "rank_local"}, world_size=3)
class OperandByRank(Toy):
    @property
    def rank_local(self):
        return ["adj"] if self.fixed and self.by == "rank_local" else []

    def model(self):
        model = AttributeNet(True, "csr")
        if my_rank() == 2 and not (self.fixed and self.by == "same data"):
            model.adj.values()[0] = 0.5
        return model


class CountingNet(Net):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("seen", torch.zeros(()))
        self.calls = 0

    def forward(self, ids):
        if self.how == "in place":
            self.seen.data += ids.sum()
        elif self.how == "assigned":
            self.seen = self.seen + ids.sum()
        elif self.how == "number":
            self.calls += 1
        return super().forward(ids)


@fault("placement.update-lost", "seen", says="replica 1", attributes={"how": "in place"}, strategy="dp")
@fault("placement.update-lost", "seen", says="DDP overwrites", attributes={"how": "in place"}, strategy="ddp")
@fault("placement.update-lost", "seen", severity="error", attributes={"how": "assigned"}, strategy="dp")
@fault("placement.update-lost", "calls", attributes={"how": "number"}, strategy="dp")
class UpdateInForward(Toy):
    def model(self):
        return CountingNet(None if self.fixed else self.how)

    def train_step(self, model, optimizers, batch):
        loss = super().train_step(model, optimizers, batch)
        if self.fixed:
            total = batch[0].sum()
            if dist.is_initialized():
                dist.all_reduce(total)
            self.net.seen += total
        return loss


@fault("placement.outputs-differ", None, strategy="dp", parity=False)
class PaddedToOwnLength(Toy):
    def model(self):
        fixed = self.fixed

        class Padding(Net):
            def forward(self, ids):
                return super().forward(ids).expand(-1, 2 if fixed else 1 + ids.device.index)

        return Padding()

    def loss(self, model, batch):
        return model(batch[0]).square().mean()
