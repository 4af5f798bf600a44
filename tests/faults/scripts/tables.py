"""Faults of tables and their ids."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import (
    Dataset,
)

from tests.faults.cases import script_fault
from tests.faults.scripts.training import (
    Added,
    batches,
    features,
    seeded,
    sharded,
    step,
    train,
    train_on_batches,
    wrapped,
)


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


@script_fault("gradient.id-out-of-range", remedy="For a label", raises=IndexError)
def labels_are_shifted_without_a_gather(fixed):
    train_on_batches(None)
    nn.functional.cross_entropy(features(4), torch.arange(4) + (0 if fixed else 4))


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


@script_fault("step.padding-not-zero", "tables")
def the_padding_index_is_applied_to_a_stack_of_tables(fixed):
    class Stacked(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.Parameter(torch.randn(2, 3, 4))
            self.tables.data.select(int(fixed), 0).zero_()

        def forward(self, x):
            ids = x.abs().long().clamp(max=2)
            first, second = (nn.functional.embedding(ids, self.tables[at], 0).sum(1) for at in (0, -1))
            return first + second - x

    train_on_batches(Stacked)


@script_fault("data.columns-overlap", "1.weight", says="2:5")
def a_slice_begins_at_the_last_column_of_another(fixed):
    class Sliced(nn.ModuleList):
        def forward(self, x):
            ids = (x.repeat(1, 2).abs() * 1000).long() % 5
            return self[0](ids[:, :3]).sum(1) + self[1](ids[:, 2 + fixed : 5]).sum(1)

    train_on_batches(lambda: Sliced([nn.Embedding(5, 4), nn.Embedding(7, 4)]))


@script_fault("data.unlinked-table", "graph", says="beyond node 4")
def the_items_are_not_offset_in_the_graph(fixed):
    class Propagating(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items, self.graph = nn.Embedding(5, 4), nn.Embedding(3, 4), torch.eye(8)
            self.graph[range(5), torch.arange(5) % 3 + 5 * fixed] = 1
            self.graph = self.graph.to_sparse_csr()

        def forward(self, x):
            return x @ (self.graph @ torch.cat([self.users.weight, self.items.weight])).T

    train_on_batches(Propagating)


def train_the_last_rows(tokens):
    """As textual inversion does. `tokens` gives those of rows 9 to 11 that a step uses."""
    model, optimizer = wrapped(lambda: nn.Embedding(12, 4), torch.optim.AdamW)
    kept = model.module.weight[:9].detach().clone()
    for number in range(5):
        step(model, optimizer, torch.tensor([number, dist.get_rank(), *tokens(number)]))
        model.module.weight.data[:9] = kept


@script_fault("step.idle-rows", "weight", says="2 in none, first row 10")
def only_the_first_placeholder_is_in_the_prompt(fixed):
    train_the_last_rows(lambda _: [9, 10, 11] if fixed else [9])
