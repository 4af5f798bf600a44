"""Finding the same samples in two runs, whatever their order, padding and layout."""

import numpy as np
import pytest

from rig.parity.modules import ModuleComparison, Side
from rig.parity.samples import align, are_same
from rig.store.traces import MicroBatch

TEXTS = [[11, 12], [21, 22, 23], [31, 32, 33, 34], [41, 42, 43, 44, 45], [51, 52, 53], [61, 62, 63, 64, 65, 66, 67]]
RANKS, ONE = [[0, 1, 2], [3, 4, 5]], [[5, 0, 3, 1, 4, 2]]
KEY = "words", 1, 0

each_layout = pytest.mark.parametrize("batch_first", [True, False], ids=["batch first", "sequence first"])
each_side = pytest.mark.parametrize("left", [False, True], ids=["right", "left"])


def padded(groups, left=False, batch_first=True):
    """The output is an embedding. Its padding holds something that depends on the batch, and gets no gradient."""
    batches = []
    for group in groups:
        texts = [TEXTS[n] for n in group]
        gaps = [[0] * (max(map(len, texts)) - len(text)) for text in texts]
        ids = np.array([gap + text if left else text + gap for text, gap in zip(texts, gaps, strict=True)])
        ids = ids if batch_first else ids.T
        output = np.where(ids, ids, sum(group))[..., None] * np.arange(1.0, 5)
        gradient = output * (ids != 0)[..., None] * len(groups)
        batches.append(MicroBatch(inputs={"0": ids}, outputs={KEY: output}, gradients={KEY: gradient}))
    return batches


def bags(groups):
    def bag(texts):
        offsets = np.cumsum([0, *map(len, texts[:-1])])
        return {"ids": np.concatenate(texts), "offsets": offsets, "dense": np.array([[t[0], 0.5] for t in texts])}

    return [MicroBatch(inputs=bag([TEXTS[n] for n in group])) for group in groups]


def given(*arrays):
    return [MicroBatch(inputs={"0": np.array(each)}) for each in arrays]


def aligned(build, got=RANKS, want=ONE):
    """The numbers of the texts that were aligned. They must be the same in both runs."""
    found = align(build(got), build(want))
    ours, theirs = (np.concatenate(groups)[own.order].tolist() for groups, own in zip((got, want), found, strict=True))
    assert ours == theirs
    return sorted(ours)


@each_layout
@each_side
def test_padded_samples_are_aligned(left, batch_first):
    assert aligned(lambda groups: padded(groups, left, batch_first)) == list(range(6))
    assert are_same(padded(RANKS, left, batch_first), padded(ONE, left, batch_first), fed=False)


@each_layout
@each_side
def test_padding_is_no_wrong_output(left, batch_first):
    got, want = Side(padded(RANKS, left, batch_first), 2), Side(padded(ONE, left, batch_first))
    (row,) = ModuleComparison(got, want).table({}, matched=False)
    assert (row.output.error, row.output_gradient.error) == (0, 0)
    got.batches[0].outputs[KEY] *= 1.01
    assert ModuleComparison(got, want).locate(None).kind == "activation"


@each_side
@pytest.mark.parametrize("other", [[[0, 1, 2, 3, 4]], [[0, 1, 2, 3, 4, 4]], [[0, 1, 2, 3, 4, 5, 5]]])
def test_a_lost_or_repeated_sample_is_noticed(left, other):
    got, want = padded(RANKS, left), padded(other, left)
    assert (are_same(got, want, fed=True), align(got, want)) == (False, None)


def test_jagged_bags_are_aligned_by_the_input_with_one_row_for_each_sample():
    assert aligned(bags) == list(range(6))
    assert are_same(bags(RANKS), bags(ONE), fed=False)
    assert not are_same(bags(RANKS), bags([[0, 1, 2, 3, 4]]), fed=True)


def test_equal_samples_are_left_out_of_the_alignment():
    assert aligned(padded, [[0, 1], [1, 2]], [[1, 2, 1, 0]]) == [0, 2]
    assert align(padded([[0], [0]]), padded([[0, 0]])) is None


def test_each_sample_knows_its_batch():
    ours, theirs = align(padded(RANKS), padded(ONE))
    assert (ours.batches.tolist(), theirs.batches.tolist()) == ([0, 0, 0, 1, 1, 1], [0] * 6)


def test_an_input_that_every_rank_gets_whole():
    graph = np.arange(12.0).reshape(4, 3)
    assert are_same(given(graph, graph), given(graph), fed=False)
    assert not are_same(given(graph, graph + 1), given(graph), fed=False)


@pytest.mark.parametrize("row", [[1, 1, 0], [0, 1, 2]], ids=["a mask", "positions"])
def test_an_input_that_always_matches_does_not_stand_for_the_samples(row):
    got, want = given([[5, 6, 7]], [[8, 9, 10]]), given([[15, 16, 17], [18, 19, 20]])
    for batch in (*got, *want):
        batch.inputs["1"] = np.array([row] * len(batch.inputs["0"]))
    assert not are_same(got, want, fed=True)


@pytest.mark.parametrize(("got", "want"), [([], []), (given([1, 2, 3]), []), ([MicroBatch()], [MicroBatch()])])
def test_without_inputs_the_samples_are_unknown(got, want):
    assert (are_same(got, want, fed=True), align(got, want)) == (False, None)
