"""The parts that record and replay a script, in one process that plays each rank in turn."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from rig.parity.runs import may_stack_views
from rig.patching import Patches
from rig.replay.script import saved, state, switches
from rig.replay.script.draws import Draws
from rig.replay.script.feed import Feed
from rig.replay.script.loaders import Loaders
from rig.replay.script.local_tensor import LocalTensor
from rig.replay.script.names import Names
from rig.replay.script.spec import TraceSpec
from rig.store.traces import MicroBatch, StepTrace, Trace, TraceFolder


def new_trace(steps=2, micro=1):
    return Trace(steps=[StepTrace(micro_batches=[MicroBatch()] * micro)] * steps)


def new_feed(source=(), **spec):
    return Feed(TraceSpec(folder="", steps=2, **spec), new_trace(), source)


@pytest.fixture
def become(monkeypatch):
    def become(rank, ranks):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))

    return become


@pytest.fixture
def play(become):
    def play(script, ranks, source=(), **spec):
        """Each rank's result of `script(rank)`, and its feed."""
        results, feeds = [], []
        for rank in range(ranks):
            become(rank, ranks)
            torch.manual_seed(rank + 100 * bool(source))
            feeds.append(feed := new_feed([each.trace for each in source], **spec))
            with Patches() as patches:
                Loaders(patches, feed)
                Draws(patches, feed, lambda: True, lambda: 0)
                results.append(script(rank))
        return results, feeds

    return play


@pytest.mark.parametrize("grouping", ["same", "shuffled"])
@pytest.mark.parametrize("ratio", [1, 2, 3, 4])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_every_recorded_row_is_used_once_in_its_own_step(grouping, ratio, ranks, become):
    draw = random.Random(0)
    for _ in range(20):
        recorded, micro = draw.randint(1, 4), draw.randint(1, 3)
        sizes = [[draw.randint(0, 9) for _ in range(recorded)] for _ in range(2 * micro)]
        feed = new_feed([new_trace(micro=micro)], grouping=grouping, ratio=ratio)
        for first in (0, micro):
            used = []
            for rank in range(ranks):
                become(rank, ranks)
                for index in range(first * ratio, (first + micro) * ratio):
                    used += feed.rows(sizes.__getitem__, index)
            batches = [(n, own, size) for n in range(first, first + micro) for own, size in enumerate(sizes[n])]
            assert sorted(used) == [(n, own, row) for n, own, size in batches for row in range(size)]


@pytest.mark.parametrize(("ranks", "ratio"), [(2, 1), (1, 2)])
def test_a_replay_with_as_many_batches_keeps_uneven_ones_whole(ranks, ratio, become):
    become(ranks - 1, ranks)
    assert new_feed([new_trace()], ratio=ratio).rows(lambda n: [3, 1], ratio - 1) == [(0, 1, 0)]


def test_shuffling_mixes_the_ranks_and_the_micro_batches(become):
    become(0, 2)
    rows = new_feed([new_trace(micro=2)], grouping="shuffled").rows(lambda n: [16, 16], 0)
    assert (len(rows), {row[:2] for row in rows}) == (16, {(0, 0), (0, 1), (1, 0), (1, 1)})


@pytest.mark.parametrize("rank", [0, 1])
def test_mirrored_ranks_get_the_rows_of_rank_0(rank, become):
    become(rank, 2)
    assert new_feed([new_trace()], grouping="mirrored").rows(lambda n: [2, 5], 1) == [(1, 0, 0), (1, 0, 1)]


def reading(batches, micro=2):
    steps = [StepTrace(micro_batches=[MicroBatch()] * micro, batches=each) for each in batches]
    return Trace(steps=steps, samples={"epoch": [[b""]]})


@pytest.mark.parametrize(("read", "mixed"), [([1, 2], {0}), ([2, 3], {0}), ([2, 4], {0, 1}), ([3, 5], {0, 1})])
def test_a_batch_with_several_backward_passes_is_not_shuffled_with_the_next_step(read, mixed, become):
    become(0, 2)
    assert {row[0] for row in new_feed([reading(read)], grouping="shuffled").rows(lambda n: [16, 16], 0)} == mixed


@pytest.mark.parametrize(("read", "again"), [(1, False), (2, True)])
def test_a_script_that_cuts_the_global_batch_into_more_chunks_keeps_that_batch(read, again):
    assert new_feed([reading([1, 2])], one_process=True).needs_other_ratio(reading([read], 4).steps[0]) is again


def test_loaders_that_are_read_side_by_side_count_as_one(play):
    def script(rank):
        return [list(zip(DataLoader(range(5)), DataLoader(range(5)), strict=True)) for _ in range(2)]

    assert play(script, 1)[1][0].batches == 2 * (5 + 1)


def test_a_draw_for_a_chunk_of_a_batch_is_doubted(play):
    def script(rank):
        return [torch.rand(len(chunk)) for batch in DataLoader(range(8), 4) for chunk in batch.chunk(2)]

    _, recorded = play(script, 2)
    for each in recorded:
        each.trace.steps = reading([1, 2]).steps
    assert "a part of a batch" in play(script, 1, recorded)[1][0].doubts[0]


class Augmented(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(1 + index) + 1


def two_epochs(rank):
    loader = DataLoader(Augmented(), 2, shuffle=True, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True))
    return [[row[row > 0].tolist() for row in batch] for _ in range(2) for batch in loader], len(loader)


def test_one_process_gets_the_ranks_augmented_samples_through_its_own_collate(play):
    ((first, _), (second, _)), recorded = play(two_epochs, 2)
    ((batches, length),), (feed,) = play(two_epochs, 1, recorded)
    assert batches == [ours + theirs for ours, theirs in zip(first, second, strict=True)]
    assert (length, feed.trace.oversize) == (2, True)
    assert [each.trace.draws for each in recorded] == [{}, {}]  # they are a part of the samples


def test_one_process_that_accumulates_gets_the_ranks_batches_in_turn(play):
    ((first, _), (second, _)), recorded = play(two_epochs, 2)
    ((batches, length),), (feed,) = play(two_epochs, 1, recorded, ratio=2)
    assert (batches[::2], batches[1::2], length, feed.trace.oversize) == (first, second, 4, False)


def test_only_a_replay_whose_batches_do_not_fit_ends_after_its_first_step(play):
    def ends(source, one_process=True, **spec):
        feed = new_feed([each.trace for each in source], one_process=one_process, **spec)
        return [feed.needs_other_ratio(new_trace(micro=micro_batches).steps[0]) for micro_batches in (1, 2)]

    (_, loaded), (_, sliced) = play(two_epochs, 2), play(lambda rank: None, 2)
    assert ends(loaded) == [False, True]
    assert ends(loaded, ratio=2) == ends(loaded, grouping="shuffled") == ends(loaded, False) == [False, False]
    assert ends(sliced) == [False, False]


def test_whole_batches_are_replayed_but_never_merged(play):
    def script(rank):
        return [batch.tolist() for batch in DataLoader(list(torch.full((2, 3), rank)), batch_size=None)]

    _, recorded = play(script, 2)
    assert play(script, 1, recorded, ratio=2)[0] == [[[0] * 3, [1] * 3] * 2]
    with pytest.raises(RuntimeError, match="cannot merge"):
        play(script, 1, recorded)


def test_a_recorded_view_does_not_keep_its_dataset(play):
    _, (feed,) = play(lambda rank: next(iter(DataLoader(torch.zeros(10_000, 4), 2))), 1)
    ((batch,),) = feed.trace.samples.values()
    assert [len(each) < 2000 for each in batch] == [True, True]


def noise(*shape):
    return lambda rank: [torch.empty(shape).normal_() for _ in range(2)]


def test_each_sample_keeps_its_noise(play):
    ranks, recorded = play(noise(2, 3), 2)
    (joined,), (feed,) = play(noise(4, 3), 1, recorded)
    assert torch.equal(torch.stack(joined), torch.cat([torch.stack(each) for each in ranks], 1))
    assert feed.doubts == []


@pytest.mark.parametrize("stacked", [False, True])
def test_each_view_of_a_sample_keeps_its_noise(stacked, play):
    def script(rank):
        (batch,) = DataLoader(torch.arange(2.0) + 2 * rank, 2)
        views = batch.repeat(3) if stacked else batch.repeat_interleave(3)
        return sorted(zip(views.tolist(), torch.rand_like(views).tolist(), strict=True))

    (first, second), recorded = play(script, 2)
    assert may_stack_views([each.trace for each in recorded])
    assert play(script, 1, recorded, stacked=stacked)[0] == [first + second]
    assert play(script, 1, recorded, stacked=not stacked)[0] != [first + second]


def test_a_draw_that_is_the_batch_grows_to_the_global_batch(play):
    def starts(rank):
        return [torch.randint(1000, (3,)).tolist() for _ in range(2)]

    (first, second), recorded = play(starts, 2)
    (joined,), (feed,) = play(starts, 1, recorded)
    assert (joined, feed.trace.oversize) == ([first[0] + second[0], first[1] + second[1]], True)


@pytest.mark.parametrize("replay", [{"ratio": 1}, {"ratio": 2}, {"grouping": "shuffled"}])
def test_each_sample_keeps_the_draws_of_its_collate(replay, play):
    """As in masked language modelling under a trainer that reads ahead, and evaluates between its steps."""

    def collate(rows):
        draws = [torch.rand(len(rows), 3) for _ in range(3)]
        return dict(zip(rows, torch.cat(draws, 1).tolist(), strict=True))

    def script(rank):
        masks = {}
        for batch in DataLoader(range(100 * rank, 100 * rank + 20), 4, collate_fn=collate):
            if not masks:
                for held_out in DataLoader(range(100 * rank + 50, 100 * rank + 56), 2, collate_fn=collate):
                    masks |= held_out
            masks |= batch
        return masks

    (first, second), recorded = play(script, 2)
    (joined,), (feed,) = play(script, 1, recorded, **replay)
    assert (joined, feed.doubts) == (first | second, [])


def test_a_draw_that_the_ranks_share_is_repeated(play):
    def shared(rank):
        return [torch.rand(3, generator=generator).tolist() for _ in range(2)]

    generator = torch.Generator()
    (first, _), recorded = play(lambda rank: generator.manual_seed(0) and shared(rank), 2)
    assert play(shared, 1, recorded)[0] == [first]


@pytest.mark.parametrize(("recording", "replay"), [(noise(), noise()), (noise(2), noise(3)), (list, noise(2))])
def test_a_draw_that_cannot_be_replayed_is_a_doubt(recording, replay, play):
    _, recorded = play(lambda rank: [] if recording is list else recording(rank), 2)
    _, (feed,) = play(replay, 1, recorded)
    assert "is not one for each sample" in feed.doubts[0]


@pytest.mark.parametrize(
    ("draw", "noted"), [(np.random.rand, 1), (random.random, 1), (lambda: torch.rand(2), 0), (list, 0)]
)
def test_only_generators_that_are_not_recorded_are_noted(draw, noted):
    feed = new_feed()
    with Patches() as patches:
        Draws(patches, feed, lambda: True, lambda: 0)
        feed.check_random_states()
        draw()
        feed.check_random_states()
    assert len(feed.random_states) == noted


def trained_names(build):
    with Patches() as patches:
        names = Names(patches)
        _kept = build()
        names.update()
    return names.trained


def net():
    return nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))


def test_a_copy_or_a_wrapper_changes_no_name():
    def plain():
        return (model := net()), torch.optim.SGD(model.parameters())

    def with_copies():
        teacher, model = net(), net()
        return teacher, copy.deepcopy(model), nn.DataParallel(model), torch.optim.SGD(model.parameters())

    assert trained_names(plain) == trained_names(with_copies) == ["0.weight", "1.weight", "1.bias"]


def test_every_trained_tensor_has_one_name():
    def build():
        models = [nn.Linear(2, 2) for _ in range(3)]
        models[1].weight = models[0].weight
        return models, torch.optim.SGD([*dict.fromkeys(p for m in models for p in m.parameters()), torch.ones(1)])

    assert trained_names(build) == [
        "weight",
        "bias",
        "Linear#2.bias",
        "Linear#3.weight",
        "Linear#3.bias",
        "parameter#5",
    ]


@pytest.fixture
def switched_off(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")  # so that it is restored
    with Patches() as patches:
        notes = set()
        switches.install(patches, lambda what, rate=None: notes.add(what))
        yield notes


@pytest.mark.parametrize(
    ("build", "call", "note"),
    [
        (lambda: nn.Dropout(0.5), None, "dropout"),
        (lambda: nn.Dropout1d(0.5), None, "dropout"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.5, batch_first=True), None, "dropout"),
        (lambda: nn.MultiheadAttention(4, 2, 0.5, batch_first=True), lambda m, x: m(x, x, x)[0], "dropout"),
        (lambda: None, lambda _, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), "dropout"),
        (lambda: nn.GRU(4, 4, 2, dropout=0.5, batch_first=True), lambda m, x: m(x)[0], "dropout"),
        (lambda: nn.BatchNorm1d(3), None, "BatchNorm's batch statistics"),
        (lambda: nn.BatchNorm1d(3, track_running_stats=False), None, "BatchNorm's batch statistics"),
        (lambda: nn.SyncBatchNorm(3), None, "BatchNorm's batch statistics"),
        (lambda: nn.Dropout(0.0), None, None),
        (lambda: nn.BatchNorm1d(3).eval(), None, None),
    ],
)
def test_a_samples_output_depends_on_neither_chance_nor_its_batch(build, call, note, switched_off):
    module, x = build(), torch.randn(6, 3, 4)
    call = call or (lambda module, x: module(x))
    torch.testing.assert_close(call(module, x)[:2], call(module, x[:2]))
    assert switched_off == ({note} if note else set())


def test_mixed_precision_is_switched_off(switched_off):
    with torch.autocast("cpu", torch.bfloat16):
        assert nn.Linear(2, 2)(torch.ones(2)).dtype == torch.float32
    assert torch.amp.GradScaler("cpu").scale(torch.ones(())) == 1
    assert switched_off == {"mixed precision"}


def uncoalesced(dense):
    half = (dense / 2).to_sparse(1)
    return torch.sparse_coo_tensor(half.indices().repeat(1, 2), half.values().repeat(2, 1), dense.shape)


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda dense: dense.to_sparse(1), id="rows"),
        pytest.param(uncoalesced, id="duplicates"),
        pytest.param(lambda dense: dense.to_sparse(), id="entries"),
        pytest.param(lambda dense: dense.to_sparse_csr(), id="CSR"),
    ],
)
@pytest.mark.parametrize("factor", [1, 0])
def test_the_sketch_of_a_sparse_tensor_is_that_of_the_dense_one(convert, factor):
    dense = factor * torch.randn(9, 5, generator=torch.Generator().manual_seed(0)).relu()
    dense[::2] = 0
    np.testing.assert_allclose(state.sketch(convert(dense)), state.sketch(dense), atol=1e-6)
    assert state.sketch(dense)[-1] == pytest.approx(float(dense.norm()))


@pytest.mark.parametrize("sparse_dim", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_sketch_does_not_depend_on_the_number_of_sparse_dimensions(sparse_dim, dtype):
    dense = torch.randn(4, 3, 5, dtype=dtype, generator=torch.Generator().manual_seed(0))
    dense[:, 1] = 0
    np.testing.assert_allclose(state.sketch(dense.to_sparse(sparse_dim)), state.sketch(dense), atol=1e-6)


def held(tensors):
    return {name: LocalTensor(each) for name, each in tensors.items()}


def test_a_weight_is_saved_again_only_after_a_change_and_is_overwritten_at_every_step(tmp_path):
    saver = saved.Saver(folder := TraceFolder(tmp_path), 0)
    paths = [folder.weights(step) for step in range(3)]
    weights = {name: torch.randn(100, 100).bfloat16().t() for name in ("frozen", "trained")}
    for step in range(3):
        weights["trained"][-1, -1] = step % 2
        saver.weights(step, held(weights))
        replayed = {name: torch.zeros_like(each) for name, each in weights.items()}
        assert state.overwrite_weights(held(replayed), saved.weights(folder, step, 1)) == []
        torch.testing.assert_close(replayed, weights, rtol=0, atol=0)
    assert [list(torch.load(path)) for path in paths] == [["frozen", "trained"], ["trained"], ["trained"]]
