import pytest
import torch
from torch.utils._pytree import tree_leaves

from rig.workloads.batches import Bags, Batch, split_inputs
from rig.workloads.gcn import Gcn

WORLD_SIZES = range(1, 9)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def joined(parts):
    """Undo a division into shards. Numbers, which weight the loss, are dropped."""
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    if isinstance(parts[0], tuple):
        return [joined(field) for field in zip(*parts, strict=True)]
    return None


def assert_same(actual, expected):
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=0, atol=0)


def test_a_batch_neither_reads_nor_moves_the_global_generator(healthy):
    torch.manual_seed(1)
    first = healthy.batch(3, 1, 2)
    healthy.batch(4, 0, 2)
    state = torch.manual_seed(2).get_state()
    assert_same(healthy.batch(3, 1, 2), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_steps_have_different_batches(healthy):
    pairs = zip(tensors(healthy.batch(0, 0, 1)), tensors(healthy.batch(3, 0, 1)), strict=True)
    assert not all(torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize("step", range(3))
def test_shards_partition_the_global_batch(healthy, step):
    def batch(rank, world_size):
        batch = healthy.batch(step, rank, world_size)
        # The graph's features go whole to every rank.
        return batch._replace(inputs=batch.inputs[1:]) if isinstance(healthy, Gcn) else batch

    for world_size in WORLD_SIZES:
        shards = [batch(rank, world_size) for rank in range(world_size)]
        assert_same(joined(shards), batch(0, 1))
        assert all(len(shard.target if isinstance(shard, Batch) else shard[0]) for shard in shards)


def test_more_ranks_than_samples_is_refused(build):
    with pytest.raises(ValueError, match=r"8 samples .* 9 ranks .* world_size"):
        build("spmm", batch_size=8).batch(0, 0, 9)


def test_scatter_gives_every_replica_a_share_and_keeps_the_output(healthy):
    model, batch = healthy.model(), healthy.batch(1, 0, 1)
    inputs = batch.inputs if isinstance(batch, Batch) else batch[:1]
    for n in WORLD_SIZES:
        shares = healthy.scatter(inputs, n) or list(zip(*(tensor.chunk(n) for tensor in inputs), strict=True))
        assert len(shares) == n
        torch.testing.assert_close(torch.cat([model(*share) for share in shares]), model(*inputs))


def test_split_bags_start_their_offsets_again():
    bags = Bags(torch.tensor([5, 6, 7, 8, 9]), torch.tensor([2, 0, 1, 2]))
    shares = [(share.ids.tolist(), share.offsets.tolist()) for (share,) in split_inputs((bags,), 2)]
    assert shares == [([5, 6], [0, 2]), ([7, 8, 9], [0, 1])]


def test_no_replica_gets_an_empty_share():
    assert [share.tolist() for (share,) in split_inputs((torch.arange(2),), 4)] == [[0], [1]]


@pytest.mark.parametrize("world_size", range(2, 9))
def test_bags_are_empty_on_no_rank_then_on_the_last_then_on_all(build, world_size):
    workload = build("empty_bags")
    ordinary, some, every = (
        [len(workload.batch(step, rank, world_size).inputs[0].ids) == 0 for rank in range(world_size)]
        for step in range(3)
    )
    assert not any(ordinary)
    assert (some[0], some[-1]) == (False, True)
    assert all(every)


def test_skipgram_has_one_lookup_with_no_ids_and_128_zero_offsets(build):
    *others, last = build("skipgram").batch(0, 0, 1).inputs[2:]
    assert [len(bags.ids) > 0 for bags in others] == [True] * 3
    assert (last.ids.tolist(), last.offsets.tolist()) == ([], [0] * 128)


def test_dlrm_ids_are_jagged_and_follow_a_power_law_over_a_table_too_large_to_list(build):
    rows = 10**12
    bags = build("dlrm", rows=rows, tables=1, batch_size=2048, ids_per_bag=5).batch(0, 0, 1).inputs[1]
    assert bags.lengths.unique().tolist() == [1, 2, 3, 4, 5]
    assert 0 == bags.ids.min() < bags.ids.max() < rows
    # Each factor of 1,000 holds the same share of the ids.
    shares = [(bags.ids < bound).float().mean().item() for bound in (10**3, 10**6, 10**9)]
    assert shares == pytest.approx([0.25, 0.5, 0.75], abs=0.03)
