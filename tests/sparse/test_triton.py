"""The Triton kernel without a GPU: under Triton's interpreter, compiled, and what keeps it from bad addresses."""

import math
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from msgspec import structs

from rig.hooks.device_meter import DeviceMeter
from rig.sparse import gpu_jobs, gpu_kernel, scan
from rig.sparse.reads import HASH, PEAK, SEGMENT, SHARES, Span
from tests.clusters.needs import need
from tests.sparse.random_reads import assert_same, random_reads


@pytest.fixture
def with_triton(tmp_path):
    folders = sorted(Path(sys.prefix).glob("triton-*/triton"))
    need(folders, "`make test` installs Triton")

    def run(*arguments, **variables):
        path = os.pathsep.join([str(folders[0].parent), str(Path(__file__).parents[2])])
        variables = os.environ | {"PYTHONPATH": path, "TRITON_HOME": str(tmp_path)} | variables
        command = [sys.executable, "-m", "tests.sparse.with_triton", *arguments]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]

    return run


@pytest.mark.slow
def test_it_reads_as_the_torch_version_does_in_one_launch_and_only_inside_its_tensors(with_triton):
    with_triton("interpret", TRITON_INTERPRET="1")


@pytest.mark.slow
def test_one_binary_for_a100_and_one_for_h100_serve_all_jobs(with_triton):
    with_triton("compile_for", "80", "90", TRITON_INTERPRET="0")


def test_a_span_that_reaches_outside_its_memory_gets_no_job():
    ids, freed = torch.arange(4), torch.ones(12)
    freed.untyped_storage().resize_(0)
    span = Span(torch.ones(12), HASH, 4, 3, 3)
    gathered = structs.replace(span, ids=ids, gather=True, limit=4)
    assert gpu_jobs.can_read(span)
    assert gpu_jobs.can_read(gathered)
    misaligned = torch.frombuffer(bytearray(52), dtype=torch.float32, offset=1, count=12)
    subclass = span.values.as_subclass(type("Wrapper", (torch.Tensor,), {}))
    for change in (
        *({"values": each} for each in (freed, misaligned, subclass, torch.ones(12, device="meta"))),
        *({field: 5} for field in ("count", "width", "stride", "offset")),
        *({"stride": -1}, {"gather": True}, {"digests": ids[:3]}, {"columns": ids[:2]}),
    ):
        assert not gpu_jobs.can_read(structs.replace(span, **change)), list(change)
    for change in ({"limit": 5}, *({"ids": each} for each in (ids[:3], ids.int(), ids[:1].expand(4), ids.to("meta")))):
        assert not gpu_jobs.can_read(structs.replace(gathered, **change)), list(change)


def test_a_share_of_a_unit_nearly_always_fits_one_tile():
    shares = scan.share_of(torch.arange(100 * gpu_jobs._SHARED_REACH)).view(100, -1)
    counts = torch.stack([(shares == share).sum(1) for share in range(SHARES)])
    assert (counts <= gpu_jobs.ROWS).float().mean() > 0.99


class Wrong:
    """A kernel that has compiled, and finds nothing."""

    def __getitem__(self, grid):
        return lambda totals, *args, **kwargs: totals.numpy().fill(0)


class Uncompilable:
    def __getitem__(self, grid):
        raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("function", "reason"),
    [(Wrong, "read its samples wrongly"), (Uncompilable, "C compiler"), (None, "Triton is not installed")],
)
def test_the_torch_version_takes_over_and_says_why(function, reason, monkeypatch):
    monkeypatch.setattr(gpu_kernel, "_loaded", {})
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "triton", None)
    if function:
        monkeypatch.setattr(gpu_kernel, "_function", lambda device: function())
    meter, reads = DeviceMeter(), random_reads(1, 8 if function else 150)
    pending = meter.measure(reads)
    meter.fetch()
    for read, got in zip(reads, meter.resolve(pending), strict=True):
        assert_same(read, got, scan.measure(read))
    assert meter.kernel[0] == "torch"
    assert reason in meter.kernel[1]


@pytest.mark.parametrize(("peak", "wanted"), [(-math.nan, None), (-0.0, 0.0)])
def test_the_torch_versions_peak_may_have_a_sign(peak, wanted, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "abs", lambda tensor: tensor)  # as a GPU treats a NaN of float64
    span = Span(torch.tensor(peak, dtype=torch.float64), PEAK, 1, 1, 1)
    words = gpu_jobs.as_words(scan.Totals(peak=span.values), torch.device("cpu")).numpy()
    [got] = gpu_jobs.readings(["peak"], [(gpu_jobs.jobs_of([gpu_jobs.record_of_words(span, 0)]), words)])
    assert repr(got) == repr(wanted)


def test_the_samples_take_the_loops_that_a_large_tensor_takes():
    kernel = gpu_kernel.GpuKernel(Wrong(), cpu := torch.device("cpu"))
    launch, launched = kernel.launch, []
    kernel.launch = lambda jobs, upload: launched.extend(jobs) or launch(jobs, upload)
    with pytest.raises(gpu_kernel.Unavailable):
        gpu_kernel.verify(kernel, cpu)
    jobs = [dict(zip(gpu_jobs._AT, each, strict=True)) for each in launched]
    assert any(job["width"] > SEGMENT and job["digests"] for job in jobs)
    assert any(job["count"] > job["reach"] * job["programs"] and job["programs"] > 1 for job in jobs)


def test_a_finalizer_may_read_a_tensor_while_the_kernel_compiles(monkeypatch):
    def compiling(device):
        monkeypatch.setattr(gpu_kernel, "_load", lambda device: "inner")
        return f"outer after {gpu_kernel.on(device)}"

    monkeypatch.setattr(gpu_kernel, "_loaded", {})
    monkeypatch.setattr(gpu_kernel, "_load", compiling)
    (thread := threading.Thread(target=gpu_kernel.on, args=[torch.device("cpu")], daemon=True)).start()
    thread.join(20)
    assert list(gpu_kernel._loaded.values()) == ["outer after inner"]


def test_a_tensor_on_the_cpu_in_one_read_with_a_gpus_does_not_change_the_reported_kernel(monkeypatch):
    gpu = torch.device("meta")
    monkeypatch.setattr(gpu_kernel, "_loaded", {gpu: gpu_kernel.GpuKernel(Wrong(), torch.device("cpu"))})
    meter = DeviceMeter(real_gpus=True)
    meter.fingerprint(torch.ones(2, device=gpu), torch.ones(2))
    assert meter.kernel == ("Triton", "")


def test_it_can_be_switched_off(monkeypatch):
    monkeypatch.setattr(gpu_kernel, "_loaded", {})
    monkeypatch.setenv("RIG_TRITON", "0")
    assert gpu_kernel.on(torch.device("cuda:0")) == "RIG_TRITON is 0"
