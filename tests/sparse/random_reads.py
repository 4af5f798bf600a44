"""Seeded reads of every kind, dtype, layout and stride, on which a kernel must agree with `rig.sparse.scan`."""

import math
import random

import torch

from rig.sparse.boxes import Box
from rig.sparse.reads import FLOATS, SHARES, Read, as_sketch, is_exact

DTYPES = [*FLOATS * 3, torch.complex64, torch.complex128, torch.int64, torch.int32, torch.int16, torch.uint8]
DTYPES += [torch.bool, torch.float8_e4m3fn]
SHAPES = [(), (0,), (1,), (7,), (1024,), (2500,), (4200,), (0, 3), (3, 0), (1, 1), (70, 1), (70, 2), (5, 3, 3, 3)]
SHAPES += [(9, 15), (9, 16), (33, 17), (150, 8), (130, 64), (3, 100), (2, 1024), (3, 1025), (2, 4200), (4200, 3)]
SHAPES += [(600, 4), (7, 32), (5, 128)]
LAYOUTS = ["plain", "plain", "offset", "columns", "steps", "reversed", "expanded", "conjugate"]
HOSTILE_IDS = [-1, -(2**63), 2**63 - 1, 2**32, 2**40 + 1]


def random_reads(seed, count):
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    return [_read(chance, generator) for _ in range(count)]


def like_reads(seed, count):
    """So few shapes and dtypes that most of them use the plan of another."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    return [_read(chance, generator, [(2500,), (9, 15)], [torch.float32], ["plain", "offset"], 2) for _ in range(count)]


def assert_same(read, got, wanted):
    if read.kind != "sketch":
        assert got == wanted, read
    elif wanted[-1] is None:
        assert got[-1] is None, read
    else:
        exact = read.tensors[0].dtype in (torch.float64, torch.complex128)
        assert is_exact(read) or got == as_sketch(got), read
        assert math.dist(got, wanted) <= (1e-12 if exact else 5e-6) * math.hypot(*wanted), read


def _read(chance, generator, shapes=SHAPES, dtypes=DTYPES, layouts=LAYOUTS, shares=SHARES):
    kind = chance.choice(["fingerprint", "summary", "checked", "peak", "finite", "sketch", "sketch"])
    shape, dtype = chance.choice(shapes), chance.choice(dtypes)
    read = Read(kind, [tensor := _dense(shape, dtype, chance, generator, layouts)])
    read.share = chance.choice([None, None, chance.randrange(shares)])
    form = chance.choice(["whole", "whole", "rows", "rows", "COO", "other"]) if shape and shape[0] else "whole"
    if form == "COO":
        height, coalesced = chance.choice([5, 10**4, 2**40]), chance.random() < 0.5
        ids = _ids(shape[0], height, chance, generator)
        ids = ids.sort().values if coalesced and chance.random() < 0.8 else ids
        size = (height, *shape[1:])
        read.tensors = [
            torch.sparse_coo_tensor(ids[None], tensor, size, is_coalesced=coalesced, check_invariants=False)
        ]
        read.kind = chance.choice([kind, kind, "invalid"])
    elif kind == "sketch" and form != "whole":
        read.box = _box(shape, chance)
    elif form == "rows":
        if chance.random() < 0.7:
            read.ids = _ids(chance.choice([0, 1, 5, 200]), shape[0], chance, generator)
        if read.ids is None or chance.random() < 0.5:
            read.window = slice(start := chance.randrange(shape[0]), start + chance.choice([0, 1, 40, 10**6]))
    elif form == "other" and len(shape) == 2 and shape[1] and dtype in FLOATS:
        read.tensors = [chance.choice([tensor.to_sparse, tensor.to_sparse_csr, tensor.to_sparse_csc])()]
    elif form == "whole" and kind != "sketch" and chance.random() < 0.3:
        read.spread = chance.choice([1, 5, 256])
    elif form == "other":
        read.tensors = [tensor, _dense(chance.choice(SHAPES), chance.choice(DTYPES), chance, generator)]
    return read


def _dense(shape, dtype, chance, generator, layouts=LAYOUTS):
    layout = chance.choice(layouts)
    stored = {
        "offset": (1 + math.prod(shape),),
        "columns": (*shape[:-1], shape[-1] + 3) if shape else (),
        "steps": (*shape, 2),
        "reversed": shape[::-1],
        "expanded": (1, *shape[1:]) if shape else (),
    }.get(layout, shape)
    values = torch.randn(stored, generator=generator, dtype=torch.complex128 if dtype.is_complex else torch.float64)
    if not dtype.is_floating_point and not dtype.is_complex:
        values = (values * 50).long()
    elif values.numel() and chance.random() < 0.2:
        values.view(-1)[chance.randrange(values.numel())] = chance.choice([math.nan, math.inf, -math.inf, -0.0])
    values = values.to(dtype)
    if layout == "offset":
        return values[1:].view(shape)
    if layout == "columns" and shape:
        return values[..., 1:-2]
    if layout == "steps":
        return values[..., 1]
    if layout == "reversed":
        return values.permute(tuple(reversed(range(len(shape)))))
    return values.conj() if layout == "conjugate" else values.expand(shape)


def _ids(count, height, chance, generator):
    ids = torch.randint(height, (count,), generator=generator)
    if count and chance.random() < 0.3:
        ids[chance.randrange(count)] = chance.choice([height, *HOSTILE_IDS])
    return ids


def _box(shape, chance):
    if len(shape) == 1 and chance.random() < 0.5:
        return Box.of_flattened((1000, 37), start := chance.randrange(100), start + shape[0])
    ranges = []
    for size in shape:
        start, split = chance.choice([0, 5, 4090]), chance.choice([0, 0, size // 2])
        runs = [(start, start + split), (start + split + 2 * bool(split), start + size + 2 * bool(split))]
        ranges.append(tuple(run for run in runs if run[0] < run[1]))
    return Box(tuple((runs[-1][1] if runs else 0) + chance.choice([0, 1]) for runs in ranges), tuple(ranges))
