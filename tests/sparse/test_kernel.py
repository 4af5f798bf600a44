"""Each build of kernel.c that this processor can run, against the definition in `scan`."""

import collections
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from rig.sparse import kernel, scan
from rig.sparse.reads import Read
from tests.sparse.random_reads import HOSTILE_IDS, assert_same, like_reads, random_reads

KERNELS = kernel.load()
REQUIRED = bool(os.environ.get("RIG_TEST_REQUIRE"))
each_kernel = pytest.mark.parametrize("built", KERNELS, ids=lambda each: each.name)
pytestmark = pytest.mark.skipif(not KERNELS and not REQUIRED, reason="the kernel is not built")


def test_the_best_build_for_the_processor_is_chosen():
    has_avx2 = torch.cpu._is_avx2_supported()
    assert [each.name for each in KERNELS] == ["AVX2"] * has_avx2 + ["portable C"]
    assert kernel.best().name == KERNELS[0].name


def test_every_build_gives_the_readings_of_the_definition(monkeypatch):
    reads = random_reads(2, 1000) + like_reads(2, 400)
    wanted = [scan.measure(read) for read in reads]
    monkeypatch.delattr(scan, "measure")  # so that no read is left to it
    for built in KERNELS * 2:  # the second time, from the cache
        for read, got, reading in zip(reads, built.measure(reads), wanted, strict=True):
            assert_same(read, got, reading)


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_value_of_16_bits_is_converted_exactly(built, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[(values.abs() < 1e15) & ((values.abs() > 1e-15) | (dtype == torch.float16))]
    for shape in [(-1, 1), (-1, 8)]:
        rows = values[: len(values) // 8 * 8].view(shape).chunk(64)
        halves, floats = (
            [Read(kind, [row]) for row in each for kind in ("sketch", "peak")]
            for each in (rows, map(torch.Tensor.float, rows))
        )
        assert built.measure(halves) == built.measure(floats)


@each_kernel
def test_digests_show_the_first_row_that_changed_and_is_not_exempt(built):
    table, exempt = torch.ones(2000, 3), torch.tensor([705, 5, 1999, *HOSTILE_IDS])
    before, after, wanted = torch.ones(3, 1200, dtype=torch.int64)
    built.measure([Read("fingerprint", [table], window=slice(700, 1900), digests=before)])
    for row, first in [(699, None), (705, None), (1900, None), (1899, 1899), (700, 700)]:
        table[row, 2] = -1
        built.measure([Read("summary", [table], window=slice(700, 1900), digests=after)])
        scan.measure(Read("summary", [table], window=slice(700, 1900), digests=wanted))
        assert torch.equal(after, wanted)
        assert built.first_changed_row(before, after, exempt, 700) == first
    with pytest.raises(ValueError, match="do not fit"):
        built.measure([Read("fingerprint", [table], digests=before)])


@each_kernel
def test_repeats_are_counted_exactly(built):
    generator = torch.Generator().manual_seed(0)
    for count, height in [(0, 1), (1, 1), (64, 1), (64, 50), (5000, 3000), (5000, 2**62)]:
        ids = torch.randint(-height, height, (count,), generator=generator)
        assert built.most_repeats(ids) == max(collections.Counter(ids.tolist()).values(), default=1)


@each_kernel
@pytest.mark.parametrize("left", [0, 4, 120])
def test_a_tensor_whose_memory_was_freed_or_shrunk_is_an_error_and_no_crash(built, left):
    whole = torch.ones(8, 4)
    reads = [Read("summary", [each]) for each in (whole, whole[4:], whole[:, 3], whole.t())]
    built.measure(reads)
    whole.untyped_storage().resize_(left)
    for read in reads:
        with pytest.raises(RuntimeError, match="out of bounds"):
            built.measure([read])


@each_kernel
@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("part", ["values", "indices", "CSR", "ids"])
def test_so_is_a_part_of_a_sparse_tensor_or_a_list_of_ids(built, planned, part):
    ids, values = torch.arange(8), torch.ones(8)
    read = Read("summary", [torch.sparse_coo_tensor(ids[None], values, (8,), check_invariants=False)])
    if part == "CSR":
        read.tensors = [torch.sparse_csr_tensor(torch.tensor([0, 8]), ids, values, (1, 8), check_invariants=False)]
    elif part == "ids":
        read = Read("summary", [values], ids=ids)
    built._plans._plans.clear()
    built.measure([read] * planned)
    (ids if part in ("indices", "ids") else values).untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="out of bounds"):
        built.measure([read])


@each_kernel
def test_memory_that_a_tensor_gives_up_lasts_until_the_kernel_has_read_it(built):
    """Another thread can do this to a tensor, even while the kernel runs."""
    sparse, dense, strided = torch.ones(4, 3).to_sparse(1), torch.ones(4, 3), torch.ones(8)
    strided.as_strided_((2, 2), (4, 1))  # it has no plan
    given = [Read("summary", [each]) for each in (sparse, dense, strided)]
    wanted = built.measure(given)
    storages = [weakref.ref(each.untyped_storage()) for each in (sparse._indices(), sparse._values(), dense, strided)]

    def reads():
        yield from given
        sparse.zero_()
        dense.data = strided.data = torch.zeros(1)
        assert all(each() is not None for each in storages)

    assert built.measure(reads()) == wanted
    assert not any(each() is not None for each in storages)


@each_kernel
def test_subnormal_numbers_work_as_before_after_a_sketch(built):
    tiny = torch.full((2, 8), 1e-42)
    assert built.measure([Read("sketch", [tiny]), Read("peak", [tiny])])[1] == tiny[0, 0].item() > 0
    assert (tiny * 2).min() > 0


def test_a_library_that_is_missing_damaged_or_from_other_source_is_not_used(tmp_path, monkeypatch):
    assert kernel.load(tmp_path) == []
    (tmp_path / "_kernel_portable.abi3.so").write_text("no library")
    assert kernel.load(tmp_path) == []
    (tmp_path / "kernel.c").write_text(kernel.SOURCE.read_text() + "\n")
    monkeypatch.setattr(kernel, "SOURCE", tmp_path / "kernel.c")
    assert kernel.load() == []


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcc") and not REQUIRED, reason="needs GCC")
def test_these_tests_pass_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    options = ["-shared", "-fPIC", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    options += ["-Wall", "-Wextra", "-Werror", f"-DSOURCE_DIGEST={kernel.source_digest()}", kernel.SOURCE]
    for name, flags in [("portable", []), ("avx2", ["-mavx2", "-mfma", "-mf16c"])][: len(KERNELS)]:
        subprocess.run(["gcc", *options, *flags, "-o", tmp_path / f"_kernel_{name}.abi3.so"], check=True)
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    script = f"""
import ctypes, pathlib, sys, torch
from rig.sparse import kernel
from tests.sparse import test_bags, test_kernel as tests
kernels = kernel.load(pathlib.Path({str(tmp_path)!r}))
assert len(kernels) == len(tests.KERNELS)
reads = tests.random_reads(3, 1000)
for built, plain in zip(kernels, tests.KERNELS):
    for read, got, wanted in zip(reads, built.measure(reads), plain.measure(reads)):
        tests.assert_same(read, got, wanted)
    tests.test_digests_show_the_first_row_that_changed_and_is_not_exempt(built)
    tests.test_repeats_are_counted_exactly(built)
    kernel.best = lambda: built
    test_bags.terms_and_sketches()
    for divided in (None, "by row", "by value"):
        test_bags.check_updates(divided)
print("passed", flush=True)
ids = torch.arange(64)
built._library.most_repeats(ids.data_ptr(), 65)  # the sanitizer must see torch's allocations
"""
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, capture_output=True, text=True)
    assert result.stdout == "passed\n", result.stderr
    assert "heap-buffer-overflow" in result.stderr
