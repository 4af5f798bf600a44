"""Faults that only a script can have. Each function trains on two ranks, and with `fixed` does what the rig advises."""

import io
import itertools
import random
import tempfile
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    get_worker_info,
    random_split,
)

from tests.faults.cases import script_fault


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def features(size=64, seed=0):
    return torch.randn(size, 4, generator=seeded(seed))


def batches(steps=6):
    return features(steps * 4, dist.get_rank()).split(4)


def wrapped(net=None, optimizer=torch.optim.SGD):
    torch.manual_seed(0)
    model = DistributedDataParallel(net() if net else nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)))
    return model, optimizer(model.parameters(), lr=0.05)


def step(model, optimizer, *inputs):
    optimizer.zero_grad()
    model(*inputs).square().mean().backward()
    optimizer.step()


def train(loader, epochs=2, begin=None, held_out=None, net=None):
    model, optimizer = wrapped(net)
    for epoch in range(epochs):
        (begin or getattr(loader.sampler, "set_epoch", int))(epoch)
        for batch in loader:
            step(model, optimizer, batch[0])
        with torch.no_grad():
            for batch in held_out or ():
                model.module(*batch)


def sharded(dataset, size=4, **options):
    return DataLoader(dataset, size, sampler=DistributedSampler(dataset), **options)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] + random.SystemRandom().random(), index)


@script_fault("data.same-samples", says="in the same order")
def same_indices_behind_augmentation(fixed):
    data = Jittered(features(24))
    train(sharded(data) if fixed else DataLoader(data, 4), epochs=1)


@script_fault("data.same-samples", severity="error")
def same_batch_behind_a_constant_input(fixed):
    class Ranker(nn.Sequential):
        def forward(self, token):
            return token

    model, optimizer = wrapped(lambda: Ranker(nn.Embedding(30, 4)))
    torch.manual_seed(dist.get_rank() * fixed)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.zeros(1))
        model.module[0](torch.randint(30, (8,))).square().mean().backward()
        optimizer.step()


@script_fault("data.overlapping-shards", remedy="If the data differs", severity="error", says="another Subset")
def split_with_the_ranks_own_seed(fixed):
    own, test = random_split(TensorDataset(features(80)), [64, 16], seeded(0 if fixed else dist.get_rank()))
    train(sharded(own), held_out=DataLoader(test, 8))


@script_fault("data.overlapping-shards", remedy="Without a DistributedSampler")
def each_rank_shuffles_for_itself(fixed):
    order = torch.randperm(64, generator=seeded(0 if fixed else dist.get_rank())).tolist()
    train(DataLoader(TensorDataset(features()), 4, sampler=order[dist.get_rank() :: 2]), epochs=1)


@script_fault("data.overlapping-shards", remedy="Without a DistributedSampler", says="in earlier steps")
def the_position_advances_by_one_ranks_batch(fixed):
    model, optimizer = wrapped()
    for number in range(6):
        step(model, optimizer, features().split(4)[number * (2 if fixed else 1) + dist.get_rank()])


@script_fault("data.datasets-differ", severity="error", says="another order")
def files_listed_in_another_order(fixed):
    order = torch.randperm(40, generator=seeded(0 if fixed else dist.get_rank()))
    train(sharded(TensorDataset(features(40)[order])))


@script_fault("data.datasets-differ", says="other samples")
def own_files_are_sharded_again(fixed):
    data = TensorDataset(features(24, dist.get_rank()))
    train(DataLoader(data, 4, shuffle=True) if fixed else sharded(data))


@script_fault("data.samples-left-out", severity="error", says="50%")
def a_shard_is_sharded_again(fixed):
    data = TensorDataset(features())
    train(sharded(data if fixed else Subset(data, range(dist.get_rank(), 64, 2)), num_workers=1))


@script_fault("data.trained-on-held-out")
def two_splits_of_one_dataset(fixed):
    data = TensorDataset(features(80))
    own, test = (random_split(data, [48, 32], seeded(0 if fixed else part))[part] for part in (0, 1))
    train(sharded(own), held_out=DataLoader(test, 8))


class Sentences(Dataset):
    def __init__(self, numbering):
        self.words = torch.randint(12, (32, 5), generator=seeded(0))
        self.ids = torch.randperm(12, generator=seeded(numbering))

    def __len__(self):
        return len(self.words)

    def __getitem__(self, index):
        return (self.ids[self.words[index]],)


@script_fault("data.ids-differ", "weight", says="The same sample")
def the_dataset_numbers_its_tokens_by_rank(fixed):
    train(sharded(Sentences(0 if fixed else dist.get_rank())), net=lambda: nn.EmbeddingBag(12, 4))


@script_fault("data.ids-differ", "weight", says="`vocabulary`")
def the_vocabulary_comes_from_the_ranks_own_text(fixed):
    texts = ["the cat sat on a mat", "a dog sat by the cat"]
    own = texts[dist.get_rank()].split()
    vocabulary = {word: n for n, word in enumerate(dict.fromkeys(" ".join(texts).split() if fixed else own))}
    model, optimizer = wrapped(lambda: nn.EmbeddingBag(8, 4))
    for start in range(4):
        step(model, optimizer, torch.tensor([[vocabulary[word] for word in own[start : start + 3]]]))


class Stream(IterableDataset):
    def __init__(self, by_worker, epoch):
        self.by_worker, self.epoch, self.rank = by_worker, epoch, dist.get_rank()

    def set_epoch(self, epoch):
        self.epoch += epoch - self.epoch

    def __iter__(self):
        worker, own = (
            get_worker_info(),
            features(32)[torch.randperm(32, generator=seeded(int(self.epoch)))][self.rank :: 2],
        )
        return ((row,) for row in (own[worker.id :: worker.num_workers] if self.by_worker else own))


@script_fault("data.repeated-batches", severity="error", says="2 workers")
def every_worker_reads_the_whole_stream(fixed):
    train(DataLoader(Stream(fixed, 0), 4, num_workers=2), epochs=1)


@script_fault("data.repeated-shuffle", remedy="With a stream and workers")
def persistent_workers_miss_the_epoch(fixed):
    stream = Stream(True, torch.tensor(0).share_memory_() if fixed else 0)
    train(DataLoader(stream, 4, num_workers=1, persistent_workers=True), begin=stream.set_epoch)


class Denoiser(nn.Linear):
    def forward(self, x, noise):
        return super().forward(x + noise) - noise


@script_fault("data.same-noise")
def one_seed_for_all_ranks(fixed):
    model, optimizer = wrapped(lambda: Denoiser(4, 4))
    torch.manual_seed(dist.get_rank() * fixed)
    for x in batches():
        step(model, optimizer, x, torch.randn_like(x))


@script_fault("data.repeated-noise")
def the_evaluation_sets_the_seed(fixed):
    model, optimizer = wrapped(lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1)))
    for x in batches():
        step(model, optimizer, x)
        with torch.random.fork_rng() if fixed else nullcontext():
            torch.manual_seed(7)


@script_fault("gradient.dropped", severity="error")
def cleared_before_each_micro_batch(fixed):
    model, optimizer = wrapped()
    for x in batches():
        for number, part in enumerate(x.split(2)):
            if not (fixed and number):
                optimizer.zero_grad(set_to_none=False)
            model(part).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@script_fault("gradient.dropped", remedy="At an epoch's end")
def the_last_micro_batch_fills_no_step(fixed):
    (model, optimizer), loader = wrapped(), sharded(TensorDataset(features(40)))
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        optimizer.zero_grad()
        for number, (x,) in enumerate(loader, 1):
            (model(x).square().mean() / (1 if number == 5 else 2)).backward()
            if number % 2 == 0 or (fixed and number == len(loader)):
                optimizer.step()
                optimizer.zero_grad()


@script_fault("step.masked-entries-move", "0.weight")
def a_hook_masks_rows_that_decay(fixed):
    model, optimizer = wrapped(optimizer=torch.optim.AdamW)
    weight = model.module[0].weight
    frozen = weight[:2].detach().clone()
    weight.register_hook(lambda gradient: gradient * torch.tensor([[0], [0], [1], [1]]))
    for x in batches():
        step(model, optimizer, x)
        if fixed:
            weight.data[:2] = frozen


@script_fault("step.update-undone", "0.weight")
def the_average_is_copied_the_wrong_way(fixed):
    model, optimizer = wrapped()
    weight = model.module[0].weight
    average = weight.detach().clone()
    for x in batches():
        step(model, optimizer, x)
        average.copy_(weight.data) if fixed else weight.data.copy_(average)


@script_fault("step.never-changed", "1.weight", remedy="In half precision")
def a_norm_in_bfloat16(fixed):
    class Normed(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).to(self[1].weight.dtype)).float() - x

    model, optimizer = wrapped(
        lambda: Normed(nn.Linear(4, 4), nn.LayerNorm(4, dtype=torch.float32 if fixed else torch.bfloat16))
    )
    optimizer.param_groups[0]["lr"] = 1e-4
    for x in batches():
        step(model, optimizer, x)


@script_fault("step.gradients-differ", "0.weight", remedy="If the model was converted")
def converted_and_converted_back(fixed):
    model, optimizer = wrapped()
    for number, x in enumerate(batches()):
        if number == 3:
            (nn.Linear(4, 1) if fixed else model.module).double().float()
        step(model, optimizer, x)


def by_hand(parameters):
    for each in parameters:
        each.data.add_(each.grad, alpha=-0.1)


@script_fault("gradient.stale", "weight")
def an_update_by_hand_keeps_its_gradients(fixed):
    model, _ = wrapped(lambda: nn.Linear(4, 1), lambda *_, **__: None)
    for x in batches():
        model(x).square().mean().backward()
        by_hand(model.parameters())
        if fixed:
            model.zero_grad()


@script_fault("step.weights-differ", "weight")
def an_update_by_hand_on_one_rank_is_larger(fixed):
    model, _ = wrapped(lambda: nn.Linear(4, 1), lambda *_, **__: None)
    for x in batches():
        model.zero_grad()
        model(x).square().mean().backward()
        for _ in range(1 if fixed else 1 + dist.get_rank()):
            by_hand(model.parameters())


@script_fault("step.gradients-differ", "0.weight", remedy="If DDP did not reduce")
def local_steps_are_never_averaged(fixed):
    """With the averaging, it is local SGD."""
    model, optimizer = wrapped()
    for number, x in enumerate(batches(7), 1):
        with model.no_sync():
            step(model, optimizer, x)
        for each in model.parameters() if fixed and number % 3 == 0 else ():
            dist.all_reduce(each.data.div_(2))


@script_fault("data.same-samples")
def forward_is_called_directly(fixed):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

        def forward(self, x):
            return x @ self.weight

    optimizer = torch.optim.SGD((net := Own()).parameters(), 0.1)
    for x in batches() if fixed else features(24).split(4):
        optimizer.zero_grad()
        net.forward(x).square().mean().backward()
        dist.all_reduce(net.weight.grad.div_(2))
        optimizer.step()


class Added(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.table = nn.Linear(4, 4), nn.Embedding(9, 4, sparse=True)

    def forward(self, x):
        return self.dense(x) + self.table(x.argmax(1))


@script_fault("reduction.shared-values", "table.weight")
def a_sparse_lookup_is_added_to_an_activation(fixed):
    def net():
        model = Added()
        if fixed:
            model.table.weight.register_hook(torch.clone)
        return model

    (model, optimizer), [x] = wrapped(net), batches(1)
    torch.manual_seed(0)
    alone = Added()
    [expected] = torch.autograd.grad(alone(x).square().mean() / 2, alone.dense.weight)
    dist.all_reduce(expected)
    del alone
    step(model, optimizer, x)
    assert torch.allclose(model.module.dense.weight.grad, expected if fixed else expected / 2)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)
        self.tie()

    def tie(self):
        self.head.weight = self.table.weight
        return self

    def forward(self, x):
        return self.head(self.table(x.argmax(1)) + x)


def train_on_batches(net, optimizer=torch.optim.SGD):
    model, optimizer = wrapped(net, optimizer)
    for x in batches():
        step(model, optimizer, x)


@script_fault("step.untied", "head.weight", severity="error")
def a_load_assigns_tied_weights_apart(fixed):
    def net():
        model = Tied()
        model.load_state_dict({key: each.clone() for key, each in model.state_dict().items()}, assign=True)
        return model.tie() if fixed else model

    train_on_batches(net)


@script_fault("step.untied", "head.weight")
def a_tied_table_is_replaced(fixed):
    def net():
        model = Tied()
        model.table = nn.Embedding(6, 4)
        return model.tie() if fixed else model

    train_on_batches(net)


@script_fault("step.padding-not-zero", "table.weight")
def the_initialisation_fills_the_padding_row(fixed):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 4, padding_idx=0)
            nn.init.normal_(self.table.weight)

        def forward(self, x):
            ids = x.abs().long().clamp(max=2)
            return (self.table(ids) * ((ids != 0)[..., None] if fixed else 1)).sum(1)

    train_on_batches(Pooled)


@script_fault("step.never-changed", "0.weight")
def the_optimizer_leaves_out_a_parameter(fixed):
    class Descent(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        def step(self):
            by_hand(self.param_groups[0]["params"][0 if fixed else 1 :])

    train_on_batches(None, Descent)


@script_fault("placement.order-differs", "b.weight")
def layers_are_made_in_the_order_of_a_set(fixed):
    class Towers(nn.ModuleDict):
        def forward(self, x):
            return self["a"](x) - self["b"](x.square())

    names = ["ab", "ba"][dist.get_rank()]
    train_on_batches(lambda: Towers([(name, nn.Linear(4, 1)) for name in (sorted(names) if fixed else names)]))


@script_fault("placement.sparse-size", "adjacency", raises=RuntimeError)
def a_sparse_matrix_has_no_size(fixed):
    model, optimizer = wrapped()
    adjacency = torch.sparse_coo_tensor([[0, 3], [1, 2]], [1.0, 1.0], *[(4, 4)] * fixed)
    for x in batches():
        step(model, optimizer, torch.sparse.mm(adjacency, x))


@script_fault("placement.wrapper-attribute", says="`in_features`", raises=AttributeError)
def the_wrapper_is_asked_for_an_attribute(fixed):
    model, optimizer = wrapped(lambda: nn.Linear(4, 1))
    for x in batches():
        step(model, optimizer, x / (model.module if fixed else model).in_features)


@script_fault("step.lost-on-resume", "weight", remedy="If shapes do not match", raises=RuntimeError)
def a_layer_is_resized_before_the_load(fixed):
    saved, net = nn.Linear(4, 2).state_dict(), nn.Linear(4, 2 if fixed else 3)
    net.load_state_dict(saved)
    train_on_batches(lambda: net)


@script_fault("step.lost-on-resume", remedy="For a scheduler", raises=KeyError)
def a_scheduler_is_built_with_last_epoch(fixed):
    model, optimizer = wrapped()
    torch.optim.lr_scheduler.StepLR(optimizer, 2, last_epoch=-1 if fixed else 3)
    for x in batches():
        step(model, optimizer, x)


@script_fault("step.lost-on-resume", remedy="If it is not written yet", raises=FileNotFoundError)
def a_rank_loads_before_the_save(fixed):
    train_on_batches(None)
    dist.broadcast_object_list(folder := [tempfile.mkdtemp(dir=".") if dist.get_rank() == 0 else None])
    if fixed and dist.get_rank() == 0:
        torch.save({}, f"{folder[0]}/last.pt")
    dist.barrier()
    if dist.get_rank() == 1:
        torch.load(f"{folder[0]}/last.pt")


def scheduled(model, optimizer, scheduler):
    for x in batches():
        step(model, optimizer, x)
        scheduler.step()


@script_fault("step.lost-on-resume", remedy="For a scheduler", severity="warning", says="at its start")
def only_the_optimizer_is_restored(fixed):
    model, first = wrapped(optimizer=torch.optim.Adam)
    scheduled(model, first, earlier := torch.optim.lr_scheduler.StepLR(first, 4))
    scheduler = torch.optim.lr_scheduler.StepLR(second := torch.optim.Adam(model.parameters()), 4)
    second.load_state_dict(first.state_dict())
    if fixed:
        scheduler.load_state_dict(earlier.state_dict())
    scheduled(model, second, scheduler)


@script_fault("step.schedule-misplaced", says="T_max")
def a_schedule_in_epochs_is_stepped_for_each_batch(fixed):
    model, optimizer = wrapped()
    scheduled(model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6 if fixed else 2))


@script_fault("step.schedule-misplaced", says="down to zero")
def the_schedule_is_divided_by_the_world_size_twice(fixed):
    model, optimizer = wrapped()
    scheduled(model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 6 if fixed else 3))


@script_fault("step.schedule-misplaced", remedy="If it has another optimizer")
def the_optimizer_is_built_again_without_its_scheduler(fixed):
    model, first = wrapped()
    second = torch.optim.SGD(model.parameters(), 0.05)
    scheduled(model, second, torch.optim.lr_scheduler.StepLR(second if fixed else first, 1))


@script_fault("gradient.not-clipped")
def the_generator_of_parameters_is_used_up(fixed):
    model, optimizer = wrapped()
    parameters = [*model.parameters()] if fixed else model.parameters()
    for x in batches():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()


@script_fault("placement.uninitialised", "1.positions")
def a_buffer_is_not_computed_after_to_empty(fixed):
    def net():
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4, 1), nn.Identity())
            model[1].register_buffer("positions", torch.arange(8.0), persistent=False)
        model.to_empty(device="cpu")[0].reset_parameters()
        if fixed:
            model[1].positions.copy_(torch.arange(8.0))
        return model

    train_on_batches(net)


@script_fault("placement.operands-differ", "Linear#2.weight")
def a_frozen_teacher_starts_from_the_ranks_seed(fixed):
    model, optimizer = wrapped(lambda: nn.Linear(4, 1))
    torch.manual_seed(0 if fixed else dist.get_rank())
    teacher = nn.Linear(4, 4, bias=False).requires_grad_(False)
    for x in batches():
        step(model, optimizer, teacher(x))


class Fields(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.table = nn.Embedding(12, 4)
        self.offsets = torch.tensor([0, *sizes[:-1]]).cumsum(0)

    def forward(self, x):
        return self.table((x[:, :3].abs() * 1000).long() % torch.tensor([2, 4, 3]) + self.offsets)


@script_fault("data.fields-share-rows", "table.weight")
def a_fields_size_is_its_largest_id(fixed):
    train_on_batches(lambda: Fields([2, 4, 3] if fixed else [1, 3, 2]))


@script_fault("step.zero-table", "table.weight")
def the_whole_table_is_taken_for_its_padding_row(fixed):
    def net():
        model = Added()
        model.table.sparse = False
        nn.init.zeros_(model.table.weight[0 if fixed else None])
        return model

    train_on_batches(net)


@script_fault("step.schedule-misplaced", remedy="On a plateau")
def a_plateau_scheduler_is_stepped_once_for_each_rank(fixed):
    model, optimizer = wrapped()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for number, x in enumerate(batches()):
        step(model, optimizer, x)
        for _ in range(1 if fixed else 2):
            scheduler.step(-number)


@script_fault("data.same-noise", remedy="After a resume")
def all_ranks_restore_one_random_state(fixed):
    model, optimizer = wrapped(lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1)))
    torch.manual_seed(dist.get_rank())
    for number, x in enumerate(batches()):
        if number == 3:
            torch.set_rng_state(seeded(9 + dist.get_rank() * fixed).get_state())
        step(model, optimizer, x)


@script_fault("step.lost-on-save", "0.weight", remedy="If a trained weight is left out", severity="warning")
def only_the_head_is_saved(fixed):
    model, optimizer = wrapped()
    step(model, optimizer, batches()[0])
    torch.save({key: each for key, each in model.state_dict().items() if fixed or ".2." in key}, io.BytesIO())


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        dist.all_reduce(total := x.clone())
        return total

    @staticmethod
    def backward(_, gradient):
        return gradient


@script_fault("step.lost-on-save", "weight", remedy="For a shard made by hand", severity="warning")
def only_the_first_rank_saves_its_shard(fixed):
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD((shard := nn.Linear(4, 4, bias=False)).parameters(), 0.1)
    for x in features(12).split(4):
        step(lambda x: Summed.apply(shard(x)), optimizer, x)
    if fixed or dist.get_rank() == 0:
        torch.save(shard.state_dict(), io.BytesIO())


@script_fault("gradient.id-out-of-range", remedy="For a label", raises=IndexError)
def labels_are_shifted_without_a_gather(fixed):
    train_on_batches(None)
    nn.functional.cross_entropy(features(4), torch.arange(4) + (0 if fixed else 4))


@script_fault("placement.collective-operands", says="all_gather", raises=RuntimeError)
def a_gather_gets_too_few_tensors(fixed):
    train_on_batches(None)
    dist.all_gather([torch.zeros(2) for _ in range(2 if fixed else 1)], torch.ones(2))


@script_fault("step.wrong-padding", "table.weight")
def the_padding_id_is_a_real_token(fixed):
    class Masking(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 4, padding_idx=2 if fixed else 0)

        def forward(self, x):
            ids = (x.abs() * 2).long().clamp(max=2)
            return (self.table(ids) * (ids != 2)[..., None]).sum(1) - x

    train_on_batches(Masking)


@script_fault("gradient.id-out-of-range", "weight", remedy="If the ids were cast", raises=RuntimeError)
def the_ids_are_cast_with_the_other_inputs(fixed):
    model, optimizer = wrapped(lambda: nn.Embedding(4, 4))
    for x in batches():
        step(model, optimizer, x.argmax(1) if fixed else x.argmax(1).half())


@script_fault("gradient.unreached", "bias", remedy="If only some steps use it", severity="error", raises=TypeError)
def a_missing_gradient_is_reduced(fixed):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((net := nn.Linear(4, 1)).parameters(), 0.1)
    for number, x in enumerate(batches()):
        optimizer.zero_grad()
        (net(x) if number < 2 else x @ net.weight.T).square().mean().backward()
        for each in net.parameters():
            each.grad = (torch.zeros_like(each) if fixed and each.grad is None else each.grad) / 2
            dist.all_reduce(each.grad)
        optimizer.step()


@script_fault("step.unsynchronised", "weight", remedy="Without DDP, or for a shard", severity="error")
def the_reduced_bucket_is_not_copied_back(fixed):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((net := nn.Linear(4, 1)).parameters(), 0.1)
    for x in batches():
        optimizer.zero_grad()
        (net(x).square().mean() / 2).backward()
        dist.all_reduce(bucket := torch.cat([net.weight.grad[0], net.bias.grad]))
        if fixed:
            net.weight.grad[0], net.bias.grad[0] = bucket.split(4)
        optimizer.step()


@script_fault("step.stale-master", "weight")
def masters_are_copied_before_the_load(fixed):
    def copies():
        return [each.detach().float().clone() for each in model.parameters()]

    model, _ = wrapped(lambda: nn.Linear(4, 1, bias=False).bfloat16(), lambda *_, **__: None)
    early = copies()
    model.module.load_state_dict({"weight": torch.ones(1, 4)})
    optimizer = torch.optim.SGD(masters := copies() if fixed else early, 0.1)
    for x in batches():
        model(x.bfloat16()).square().mean().backward()
        masters[0].grad, model.module.weight.grad = model.module.weight.grad.float(), None
        optimizer.step()
        model.module.weight.data.copy_(masters[0])


@script_fault("data.repeated-shuffle", remedy="With itertools.cycle")
def the_loader_is_cycled(fixed):
    def epochs():
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader

    (model, optimizer), loader = wrapped(), sharded(TensorDataset(features(24)))
    for (x,) in itertools.islice(epochs() if fixed else itertools.cycle(loader), 7):
        step(model, optimizer, x)


@script_fault("data.repeated-noise")
def each_epoch_begins_from_one_seed(fixed):
    model, optimizer = wrapped()
    for number, x in enumerate(batches()):
        if not number or (number == 3 and not fixed):
            torch.manual_seed(dist.get_rank())
        step(model, optimizer, x + torch.randn_like(x))


@script_fault("step.not-optimized", "0.weight", says="do not follow")
def a_weight_is_normalised_and_never_updated(fixed):
    model, _ = wrapped(optimizer=lambda *_, **__: None)
    weight, *others = model.parameters()
    optimizer = torch.optim.SGD(others, 0.05)
    for x in batches():
        model.zero_grad()
        step(model, optimizer, x)
        by_hand([weight] * fixed)
        weight.data[0] *= 0.999


@script_fault("step.unfrozen", "table.weight")
def a_frozen_table_is_resized(fixed):
    def net():
        model = Added()
        model.table.requires_grad_(False)
        model.table = nn.Embedding(12, 4)
        model.table.requires_grad_(not fixed)
        return model

    train_on_batches(net)


@script_fault("data.ids-rounded", "weight")
def ids_pass_through_float32(fixed):
    model, optimizer = wrapped(lambda: nn.Embedding(64, 4))
    for ids in 2**26 + torch.randint(56, (4, 8), generator=seeded(dist.get_rank())):
        step(model, optimizer, (ids if fixed else ids.float().long()) - 2**26)


@script_fault("gradient.still-scaled", remedy="If they are unscaled twice", severity="error", raises=RuntimeError)
def each_micro_batch_is_unscaled(fixed):
    (model, optimizer), scaler = wrapped(), torch.amp.GradScaler("cpu")
    for number, x in enumerate(batches(), 1):
        scaler.scale(model(x).square().mean()).backward()
        if number % 2 == 0 or not fixed:
            scaler.unscale_(optimizer)
        if number % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def dealt_out(loader):
    """As Accelerate shards a loader."""
    own = list(BatchSampler(loader.sampler, 4, drop_last=False))[dist.get_rank() :: 2]
    return DataLoader(loader.dataset, batch_sampler=own)
