"""The parts of a tensor, however it is divided, give back the tensor and its sketch."""

import itertools
import math
import random

import pytest
import torch

from rig.sparse.boxes import Box
from rig.sparse.sketches import sketch


def divided(shape, draw):
    """Boxes that cover the shape once. Some are empty, and some have several ranges."""
    if draw.random() < 0.3:
        cuts = sorted([0, math.prod(shape), *(draw.randint(0, math.prod(shape)) for _ in range(3))])
        return [Box.of_flattened(shape, start, stop) for start, stop in itertools.pairwise(cuts)]
    owners = [torch.tensor([draw.randrange(2) for _ in range(length)]) for length in shape]
    return [
        Box.of_indices(shape, [(each == at).nonzero().flatten() for each, at in zip(owners, place, strict=True)])
        for place in itertools.product(range(2), repeat=len(shape))
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(7,), (9, 4), (3, 4, 5)], ids=str)
def test_parts_add_up_to_the_whole(shape, dtype):
    draw, whole = random.Random(0), torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    for _ in range(10):
        boxes, joined = divided(shape, draw), torch.zeros_like(whole)
        for box in boxes:
            assert box.take(whole).shape == box.sizes
            box.put(box.take(whole), joined)
        assert torch.equal(joined, whole)
        torch.testing.assert_close(
            sum(sketch(box.take(whole), box) for box in boxes), sketch(whole), atol=1e-4, rtol=1e-5
        )


def test_a_sparse_shard_has_the_sketch_of_its_global_rows():
    box, whole = Box.of_indices((8, 2), [torch.tensor([1, 2, 6]), torch.arange(2)]), torch.zeros(8, 2)
    whole[6] = torch.tensor([3.0, 4.0])
    assert box.rows(torch.tensor([2])).tolist() == [6]
    torch.testing.assert_close(sketch(box.take(whole).to_sparse(1), box), sketch(whole))


def test_the_same_values_in_another_box_have_another_sketch():
    values, (upper, lower) = torch.ones(2, 3), (Box.at((4, 3), (start, 0), (2, 3)) for start in (0, 2))
    assert (upper.key, lower.key, Box.whole((4, 3)).key) == ("0:2,0:3", "2:4,0:3", "")
    assert not torch.allclose(sketch(values, upper), sketch(values, lower))
