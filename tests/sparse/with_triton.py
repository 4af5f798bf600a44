"""What `test_triton.py` runs in a process that can import Triton. `agree` also runs on real GPUs."""

import sys

import numpy as np
import torch

from rig.hooks import device_reads
from rig.hooks.device_meter import DeviceMeter
from rig.sparse import gpu_jobs, gpu_kernel, scan
from rig.sparse.layouts import parts
from rig.sparse.plans import Packed
from rig.sparse.reads import Read
from tests.sparse.random_reads import HOSTILE_IDS, assert_same, random_reads

GIVEN = []  # the tensors that the next launch may touch


def agree(reads, on_device=None):
    """The readings equal the oracle's."""
    meter = DeviceMeter()
    for read in on_device or reads:
        GIVEN.extend(
            part for each in (*read.tensors, read.ids, read.digests) if each is not None for part in parts(each)
        )
    pending = meter.measure(on_device or reads)
    meter.fetch()
    GIVEN.clear()
    assert meter.kernel == ("Triton", ""), meter.kernel
    for read, got in zip(reads, readings := meter.resolve(pending), strict=True):
        assert_same(read, got, scan.measure(read))
    return readings


def audit(kernel):
    """Fail at any access outside the tensors of a launch, or not aligned. Returns the launches' jobs as they come."""
    from triton.runtime.interpreter import InterpreterBuilder

    launched, ranges = [], []
    can_read, function, launch = gpu_jobs.can_read, kernel._function, kernel.launch

    def noting(span):
        assert can_read(span), f"the torch version would read {span}"
        GIVEN.extend(each for each in (span.values, span.ids, span.columns, span.digests) if each is not None)
        return True

    class Auditing:
        def __getitem__(self, grid):
            def run(*args, **kwargs):
                storages = [each.untyped_storage() for each in (*GIVEN, *args[:4])]
                ranges[:] = np.array(sorted((s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages), np.uint64).T
                function[grid](*args, **kwargs)

            return run

    def checked(name, pointers_at, mask_at):
        def access(*args, original=getattr(InterpreterBuilder, name)):  # noqa: B008
            pointers, (starts, stops) = args[pointers_at], ranges
            at, size = pointers.data[args[mask_at].data], pointers.get_element_ty().primitive_bitwidth // 8
            within = np.searchsorted(starts, at, "right") - 1
            assert ((within >= 0) & (at + size <= stops[within]) & (at % size == 0)).all(), name
            return original(*args)

        setattr(InterpreterBuilder, name, access)

    checked("create_masked_load", 1, 2), checked("create_masked_store", 1, 3), checked("create_atomic_rmw", 2, 4)
    gpu_jobs.can_read, kernel._function = noting, Auditing()
    kernel.launch = lambda jobs, upload: launched.append(jobs) or launch(jobs, upload)
    return launched


def interpret(seed="0", count="40", side="256"):
    """The interpreter's time goes by operations and not by their size, so by default a tile is large."""
    kernel = gpu_kernel.on(torch.device("cpu"))  # this reads the samples, with the tile that GPUs have
    assert not isinstance(kernel, str), kernel
    kernel._tile, launched = {"ROWS": int(side), "COLUMNS": int(side)}, audit(kernel)
    agree(random_reads(int(seed), int(count)))
    assert len(launched) == 1

    table = torch.arange(12.0).view(4, 3)
    agree([Read("summary", [table], ids=torch.tensor([2, 4, *HOSTILE_IDS]), share=share) for share in (None, 0, 3)])

    # A program takes several units, and a sketch is the same alone as in a batch.
    gpu_jobs._MOST_PROGRAMS, table = 2, torch.randn(1100, 3, generator=torch.Generator().manual_seed(0))
    reads = [Read("sketch", [table]), Read("summary", [table], share=3), Read("summary", [table.view(-1)])]
    assert agree(reads[:1])[0] == agree(reads)[0]

    for tensor, share in ((table, None), (table, 5), (table.view(3, 1100), None)):
        got, wanted = torch.ones(2, len(tensor), dtype=torch.int64)
        agree(
            [Read("summary", [tensor], share=share, digests=wanted)],
            [Read("summary", [tensor], share=share, digests=got)],
        )
        assert torch.equal(got, wanted)

    # Temporary tensors are launched before there are too many, and a plan serves other rows of another tensor.
    device_reads._MOST_BYTES, before = 200, len(launched)
    agree([Read("checked", [table[:9] + n], window=slice(n, n + 4), ids=torch.arange(n + 1)) for n in range(8)])
    assert len(launched) - before == 4


def compile_for(*architectures):
    """Through the steps of a real launch, up to loading the binary."""
    import triton
    from triton.backends.compiler import GPUTarget

    from rig.sparse.triton_kernel import kernel

    class Driver:
        def __init__(self, architecture):
            self.get_current_device = lambda: architecture
            self.get_current_stream = lambda device: 0
            self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)

    class Compiling:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: built.append(kernel.warmup(*args, grid=grid, **kwargs))

    launcher = gpu_kernel.GpuKernel(Compiling(), torch.device("cpu"))
    packed = Packed()
    for span in gpu_kernel._samples(torch.device("cpu")):
        packed.add(span, 0, gpu_jobs.pieces(span))
    jobs = packed.records
    for architecture in map(int, architectures):
        built = []
        triton.runtime.driver.set_active(Driver(architecture))
        for some in (jobs, jobs[:2], jobs * 16, *([job] for job in jobs)):
            launcher.launch(gpu_jobs.jobs_of(some), lambda numbers, device: torch.from_numpy(numbers)[1:])
        [binary] = set(built)
        assert binary.asm["cubin"]
        assert f".target sm_{architecture}" in binary.asm["ptx"]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
