"""Launches the Triton kernel, on a device where it has compiled and has read some samples as `scan` does."""

import math
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from rig.sparse import gpu_jobs, scan, sketches
from rig.sparse.gpu_jobs import COLUMNS, ROWS, TOTALS
from rig.sparse.host import Array
from rig.sparse.plans import Packed, Piece, Plans
from rig.sparse.reads import FLOATS, HASH, PEAK, SEGMENT, SKETCH, Kind, Span, reading

Upload = Callable[[Array, torch.device], Tensor]

_lock = threading.RLock()  # DataParallel's threads may all come at once, and a finalizer may read while it compiles
_loaded: dict[torch.device, "GpuKernel | str"] = {}


class Unavailable(Exception):
    pass


class GpuKernel:
    def __init__(self, function: Any, device: torch.device, tile: tuple[int, int] = (ROWS, COLUMNS)) -> None:
        self._function, self._device, self._tile = function, device, dict(zip(("ROWS", "COLUMNS"), tile, strict=True))
        self._multipliers = scan.multipliers(device)
        self._tables = torch.cat([each for axis in (0, 1) for each in sketches.tables(axis, device)])
        self.plans = Plans(device, _planned)

    def launch(self, jobs: Array, upload: Upload) -> Tensor:
        """On the current stream, without waiting. That stream orders it before any reuse of the tensors' memory."""
        device, (first, programs) = self._device, gpu_jobs.arguments_of(jobs)
        totals = torch.empty(programs * TOTALS, dtype=torch.int64, device=device)
        table = upload(gpu_jobs.table_of(jobs), device) if len(jobs) > 1 else totals
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # Triton uses the current one
            arguments = totals, table, self._multipliers, self._tables, len(jobs), *first
            self._function[programs,](*arguments, **self._tile, enable_fp_fusion=True)  # 3.9 warns unless it is given
        return totals


def _planned(span: Span) -> list[Piece] | None:
    return gpu_jobs.pieces(span) if gpu_jobs.can_read(span) and not gpu_jobs.must_be_zeroed(span) else None


def on(device: torch.device) -> GpuKernel | str:
    """The kernel, or why there is none. The first call for a device compiles it, and waits for the device."""
    if (found := _loaded.get(device)) is None:
        with _lock:
            found = _loaded[device] = _loaded.get(device) or _load(device)
    return found


def _load(device: torch.device) -> GpuKernel | str:
    try:
        kernel = GpuKernel(_function(device), device)
        verify(kernel, device)
    except Unavailable as error:
        return str(error)
    except Exception as error:  # Triton raises many kinds, as for a missing C compiler or a read-only cache
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # if the script has made the device fail, this says so
        return f"Triton failed: {type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200]}"
    return kernel


def _function(device: torch.device) -> Any:
    """Triton's interpreter would follow a GPU's addresses on the CPU, so it gets only the CPU's tensors."""
    if os.environ.get("RIG_TRITON") == "0":
        raise Unavailable("RIG_TRITON is 0")
    if not (
        os.environ.get("TRITON_INTERPRET") if device.type == "cpu" else device.type == "cuda" and torch.version.cuda
    ):
        raise Unavailable("the Triton kernel is for NVIDIA's GPUs")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise Unavailable("Triton needs compute capability 8.0")
    try:
        import triton
    except ImportError:
        raise Unavailable("Triton is not installed") from None
    from rig.sparse.triton_kernel import kernel

    if isinstance(kernel, triton.JITFunction) != (device.type == "cuda"):
        raise Unavailable("TRITON_INTERPRET does not suit this device")
    return kernel


def verify(kernel: GpuKernel, device: torch.device) -> None:
    """A compiler's fault must not become a finding. The reference is computed on the CPU."""
    samples, packed = _samples(device), Packed()
    for total, span in enumerate(samples):
        if span.digests is not None and gpu_jobs.must_be_zeroed(span):
            span.digests.zero_()
        packed.add(span, total, gpu_jobs.pieces(span))
    # A program then takes several units, as of a large tensor.
    jobs = gpu_jobs.jobs_of(packed.records, most_programs=2)
    words = kernel.launch(jobs, lambda numbers, device: torch.from_numpy(numbers).to(device)).cpu()
    alone = kernel.launch(jobs[:1], lambda numbers, device: words).cpu()
    same = torch.equal(alone, words[: len(alone)])
    kinds: tuple[Kind, ...] = ("summary", "invalid", "sketch")
    found = (gpu_jobs.readings([kind] * len(samples), [(jobs, words.numpy())]) for kind in kinds)
    for span, reference, summary, invalid, sketch in zip(samples, _samples(torch.device("cpu")), *found, strict=True):
        wanted = scan.scan(reference)
        hashed, peak = (0 if each is None else each.item() for each in (wanted.hashed, wanted.peak))
        same &= summary == reading("summary", False, span.seed + int(hashed), peak, False, ())
        same &= invalid == bool(wanted.invalid)
        if wanted.sums is not None:
            same &= None not in sketch and all(map(_is_close, [*sketch[:-1], sketch[-1] ** 2], wanted.sums.tolist()))
        if span.digests is not None and reference.digests is not None:
            same &= torch.equal(span.digests.cpu(), reference.digests)
    if not same:
        raise Unavailable("the Triton kernel read its samples wrongly")


def _is_close(got: float, wanted: float) -> bool:
    return math.isclose(got, wanted, rel_tol=1e-4, abs_tol=1e-3)


def _samples(device: torch.device) -> list[Span]:
    """They take each branch of the kernel. An invalid id is near, so that even a wrong kernel stays in their memory."""
    waves = torch.arange(3 * SEGMENT, dtype=torch.float64, device="cpu").sin()
    single, double, half, bfloat = (waves.to(dtype).to(device) for dtype in FLOATS)
    ids = torch.tensor([3, 0, 3, 9, 5], device=device)
    digests = [torch.ones(length, dtype=torch.int64, device=device) for length in (40, 70, 2)]
    return [
        Span(single, HASH | PEAK, 40, 35, 37, seed=2**63 + 1, offset=1, digests=digests[0]),
        Span(double, HASH | PEAK, 5, 7, 7, ids=ids, gather=True, limit=9),
        Span(half, HASH | PEAK, 70, 3, 3, share=2, first=2**33, digests=digests[1]),
        Span(single, HASH | PEAK, 2, SEGMENT + 3, SEGMENT + 4, digests=digests[2]),
        Span(bfloat.view(torch.uint8), HASH, 1, SEGMENT + 5, 0),
        Span(single, 0, 3, 1, 1, ids=ids, ascending=True),
        Span(single, SKETCH, 3, 40, 40, first=5000, first_column=7),
        Span(double, SKETCH, 5, 3, 3, ids=ids),
        Span(half, SKETCH, 2, 5, 5, columns=ids),
        Span(bfloat, SKETCH, 1000, 2, 2, share=0),
    ]
