"""Joining the ranks' shards: their sketches, their saved values, and the places of those that a script made itself."""

import numpy as np
import pytest
import torch

from rig.parity import places, shards
from rig.parity.steps import compare
from rig.replay.script import saved, state
from rig.replay.script.local_tensor import LocalTensor, box_at
from rig.sparse.boxes import Box
from rig.store.traces import Place, StepTrace, Trace, TraceFolder
from tests.parity.built import HEAD, STEM, multiply, run, sketch


def sharded(traces, count):
    """STEM has `count` boxes. The first one's sketch is twice the others'."""
    for trace in traces:
        box = trace.rank % count
        share = (1 + (not box)) / (count + 1)
        trace.shapes[STEM], trace.sharded[STEM], trace.boxes[STEM] = (3, 4), "FSDP", (f"box {box}", 12 // count)
        for sketches in (trace.last_weights, *(part for s in trace.steps for part in (s.weights, s.gradients))):
            sketches[STEM] = np.append(sketches[STEM][:-1] * share, sketches[STEM][-1] * share**0.5)
    return traces


@pytest.mark.parametrize(("ranks", "count"), [(2, 2), (4, 4), (4, 2)])
def test_shards_add_up_to_one_process(ranks, count):
    traces = sharded(run(ranks), count)
    result = compare(shards.joined(traces), run(1))
    assert (shards.unjoinable(traces), result.steps, result.mismatches, result.doubted) == (None, 3, [], [])


def test_one_wrong_shard_is_a_mismatch():
    traces = sharded(run(2), 2)
    multiply(traces[1:], 2, [STEM])
    assert [each.tensor for each in compare(shards.joined(traces), run(1)).mismatches] == [STEM]


def test_replicas_that_differ_are_left_to_the_step_checks():
    traces = sharded(run(4), 2)
    multiply(traces[3:], 2, [STEM])
    result = compare(shards.joined(traces), run(1))
    assert [(each.what, each.reason) for each in result.skipped] == [(STEM, "the gradient differs by rank")]


def test_a_missing_shard_cannot_be_joined():
    assert "have 6 values in all, and it has 12" in shards.unjoinable(sharded(run(2), 2)[:1])


@pytest.mark.parametrize(("batches", "follows"), [("aabb", [None, 0, None, 2]), ("abcd", [None] * 4)])
def test_ranks_with_the_same_samples_count_once(batches, follows):
    traces = [Trace(rank=rank, first_batches=[each]) for rank, each in enumerate(batches)]
    assert [each.follows for each in shards.with_followers(traces)] == follows


@pytest.mark.parametrize(("factor", "certain"), [(2.0, True), (np.array([1, -1, 2, 3, 1]), False)])
def test_a_mismatch_that_a_wrong_guess_could_cause_gives_no_verdict(factor, certain):
    traces = multiply(run(2), factor, [HEAD])
    for trace in traces:
        trace.places = {HEAD: Place(name=HEAD, dim=0, start=2 * trace.rank, length=4)}
    result = compare(traces, run(1))
    assert (bool(result.mismatches), "another order" in (result.no_verdict or "")) == (certain, not certain)


def test_a_step_that_matches_confirms_the_guess():
    traces = multiply(run(2), np.array([1, -1, 2, 3, 1]), [HEAD], step=2)
    for trace in traces:
        trace.places = {HEAD: Place(name=HEAD, dim=0, start=2 * trace.rank, length=4)}
    assert compare(traces, run(1)).failed_steps == [2]


def test_whole_tensors_under_their_own_names_are_no_guess():
    traces = multiply(run(2), np.array([1, -1, 2, 3, 1]), [HEAD])
    traces[1].places = {HEAD: Place(name=HEAD)}
    assert compare(traces, run(1)).failed_steps == [0, 1, 2]


def test_a_table_that_only_one_process_fuses_is_left_out():
    [single] = multiply(run(1), 3, [STEM])
    single.fused = [STEM]
    result = compare(run(2), [single])
    assert (result.steps, result.mismatches, [each.what for each in result.skipped]) == (3, [], [STEM])


@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_table_that_only_the_ranks_fuse_is_compared_by_its_change(factor):
    traces = multiply(run(2), 3, [STEM])
    for trace in traces:
        trace.fused, trace.last_weights[STEM] = [STEM], trace.last_weights[STEM] * factor
    result = compare(traces, run(1))
    assert (result.mismatches, len(result.doubted)) == ([], factor != 1)


@pytest.mark.parametrize(("by", "error", "failed"), [("FSDP", 0.1, []), ("FSDP", 1.4, [2]), (None, 0.1, [2])])
def test_an_update_of_shards_in_bf16_has_a_wide_tolerance(by, error, failed):
    traces = run(2)
    for trace in traces:
        trace.rounded, trace.sharded = [STEM], {STEM: by} if by else {}
        trace.last_weights[STEM][:-1] += error * (trace.last_weights[STEM] - trace.steps[2].weights[STEM])[:-1]
    result = compare(traces, run(1))
    assert (result.failed_steps, len(result.skipped)) == (failed, bool(by))


@pytest.mark.parametrize("first", [0, 1])
def test_the_guess_for_a_frozen_tensor_needs_a_step_that_matches(first):
    traces = run(2)
    for step in range(first, 3):
        multiply(traces, np.array([1, -1, 2, 3, 1]), [HEAD], step=step)
    traces[0].places = {"frozen": Place(name="frozen", dim=0, start=0, length=4)}
    assert compare(traces, run(1)).failed_steps == [1, 2] * first


def holding(rank, shapes, seed=None):
    draw = np.random.default_rng(rank if seed is None else seed)
    weights = {name: sketch(draw.normal(size=shape)) for name, shape in shapes.items()}
    return Trace(rank=rank, shapes=shapes, epsilons=dict.fromkeys(shapes, 1e-7), steps=[StepTrace(weights=weights)])


def test_tables_that_each_rank_numbers_from_0_are_tried_in_blocks_and_in_turn():
    whole = holding(0, {f"tables.{index}.weight": (5, 2) for index in range(4)})
    ranks = [holding(rank, {f"tables.{index}.weight": (5, 2) for index in range(2)}) for rank in range(2)]
    found = [[[each.name[7] for each in own.values()] for own in guess] for guess in places.guesses(ranks, whole)]
    assert found == [[["0", "1"], ["2", "3"]], [["0", "2"], ["1", "3"]]]


@pytest.mark.parametrize(("seeds", "starts"), [((0, 1), [0, 3]), ((0, 0), [0, 3]), ((0, 1, 0, 1), [0, 3, 0, 3])])
def test_parts_of_a_layer_are_put_side_by_side(seeds, starts):
    ranks = [holding(rank, {"w": (4, 3)}, seed) for rank, seed in enumerate(seeds)]
    first = places.guesses(ranks, holding(0, {"w": (4, 6)}))[0]
    assert [each["w"] for each in first] == [Place(name="w", dim=1, start=start, length=6) for start in starts]


@pytest.mark.parametrize("shape", [(4, 3), (4, 7), (8, 6), (24,)])
def test_nothing_is_guessed_for_a_whole_model_or_for_parts_that_do_not_fit(shape):
    assert places.guesses([holding(rank, {"w": (4, 3)}) for rank in range(2)], holding(0, {"w": shape})) == []


LAYOUTS = {
    "whole": [Box.whole((6, 4))],
    "rows": [Box.at((6, 4), (0, 0), (4, 4)), Box.at((6, 4), (4, 0), (2, 4))],
    "columns": [Box.at((6, 4), (0, start), (6, 2)) for start in (0, 2)],
    "interleaved": [box_at(Place(name="w", dim=0, start=start, step=2, length=6), (3, 4)) for start in (0, 1)],
}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("replayed", LAYOUTS)
@pytest.mark.parametrize("recorded", LAYOUTS)
def test_a_replay_takes_its_own_box_of_any_recorded_ones(recorded, replayed, sparse, tmp_path):
    weights, folder, ranks = torch.arange(24.0).view(6, 4), TraceFolder(tmp_path), len(LAYOUTS[recorded])
    gradient = weights * torch.tensor([1, 0, 0, 1, 1, 0])[:, None]
    for rank, box in enumerate(LAYOUTS[recorded]):
        saver, held, own = saved.Saver(folder, rank), {"w": LocalTensor(box.take(weights), box)}, box.take(gradient)
        saver.weights(0, held)
        saver.gradients(0, 0, held, {"w": own.to_sparse(1) if sparse else own})
    for box in LAYOUTS[replayed]:
        held = LocalTensor(torch.nn.Parameter(torch.zeros(box.sizes)), box)
        assert state.overwrite_weights({"w": held}, saved.weights(folder, 0, ranks)) == []
        state.overwrite_gradient(held, saved.gradients(folder, 0, ranks)["w", 0])
        assert torch.equal(held.tensor, box.take(weights))
        assert (held.tensor.grad.is_sparse, held.tensor.grad.to_dense().tolist()) == (
            sparse,
            box.take(gradient).tolist(),
        )
