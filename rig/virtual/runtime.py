"""The functions of ``torch.cuda`` and ``torch.accelerator``."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
import torch.backends.cudnn

from rig.patching import Patches
from rig.virtual.errors import NotEmulated
from rig.virtual.state import note, process, thread
from rig.virtual.tags import CPU, parse_device

_IGNORED = (
    *("init", "empty_cache", "empty_host_cache", "ipc_collect", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats", "set_sync_debug_mode"),
    *("reset_max_memory_allocated", "reset_max_memory_cached"),
)


@dataclasses.dataclass(frozen=True)
class Properties:
    uuid: str
    name: str = "Virtual GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = 16 << 30
    multi_processor_count: int = 1
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def _index(device: Any = None) -> int:
    index = parse_device("cuda" if device is None else getattr(device, "idx", device))
    if index is None or index == CPU:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return index


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before, thread.device = thread.device, _index(index)
    return before


def _set_device(device: Any) -> None:
    _exchange_device(device if isinstance(device, int) else _index(device))


def _synchronize(device: Any = None) -> None:
    _index(device)


def _unmeasured(answer: Callable[[], Any]) -> Callable[..., Any]:
    def measure(*args: Any, **kwargs: Any) -> Any:
        note("GPU memory", "is not counted: the statistics read zero, and nothing runs out of memory")
        return answer()

    return measure


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotEmulated(f"virtual GPUs cannot imitate {what}")

    return refuse


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


_BOTH: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_IGNORED, _nothing),
    **dict.fromkeys(["memory_stats", "memory_stats_as_nested_dict"], _unmeasured(lambda: collections.defaultdict(int))),
    **dict.fromkeys(["memory_allocated", "max_memory_allocated"], _unmeasured(int)),
    **dict.fromkeys(["memory_reserved", "max_memory_reserved"], _unmeasured(int)),
    **dict.fromkeys(["mem_get_info", "get_memory_info"], _unmeasured(lambda: (Properties.total_memory,) * 2)),
    **dict.fromkeys(["utilization", "memory_usage", "device_memory_used"], _unmeasured(int)),
    **dict.fromkeys(["temperature", "power_draw", "clock_rate"], _unmeasured(int)),
    **dict.fromkeys(["current_device", "current_device_index"], lambda: thread.device),
    **dict.fromkeys(["set_device", "set_device_index"], _set_device),
    "memory_summary": _unmeasured(lambda: "Virtual GPUs do not count memory."),
    "memory_snapshot": _unmeasured(list),
    "is_available": lambda: True,
    "device_count": lambda: process.count,
    "synchronize": _synchronize,
}

_CUDA: dict[str, Callable[..., Any]] = {
    "is_initialized": lambda: process.initialized and not process.bad_fork,
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": lambda: False,
    "can_device_access_peer": lambda device, peer_device: _index(device) != _index(peer_device),
    "get_device_properties": lambda device=None: Properties(uuid=f"virtual-{_index(device)}"),
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": _exchange_device,
    "_lazy_call": lambda callable, **kwargs: callable(),
    # Everything that would reach the driver, from Python or C++, comes through here first.
    "_lazy_init": _refusal("this call, which needs the CUDA driver"),
}


def _get_rng_state(device: Any = "cuda") -> torch.Tensor:
    return torch.cuda.default_generators[_index(device)].get_state()


def _keep_plain_attention(original: Callable[[bool], None], enabled: bool) -> None:
    if not enabled:
        note("the choice of attention kernels", "is not kept to: whether CUDA has one that fits is not found")
    original(True)


def replace_present(patches: Patches, owner: Any, replacements: Mapping[str, Callable[..., Any]]) -> None:
    """For public functions that only some versions of torch have."""
    for name, replacement in replacements.items():
        if hasattr(owner, name):
            patches.replace(owner, name, replacement)


def install(patches: Patches) -> None:
    replace_present(patches, torch.cuda, _BOTH)
    replace_present(patches, torch.accelerator, _BOTH)
    for name, function in _CUDA.items():
        patches.replace(torch.cuda, name, function)
    patches.set(torch.cuda, "_initialized", True)  # checkpointing saves the GPUs' random state only if so
    patches.replace(torch.cuda, "get_rng_state", _get_rng_state)
    patches.replace(torch.cuda, "initial_seed", lambda: torch.cuda.default_generators[thread.device].initial_seed())
    patches.replace(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
    patches.replace(torch._C, "_get_accelerator", lambda check=False: torch.device("cuda"))
    torch.get_device_module.cache_clear()
    patches.callback(torch.get_device_module.cache_clear)
    patches.replace(torch._C, "_accelerator_exchangeDevice", _exchange_device)
    patches.replace(torch._C, "_accelerator_maybeExchangeDevice", _exchange_device)
    replace_present(patches, torch.cuda.nvtx, dict.fromkeys(["range_push", "range_pop", "mark"], _nothing))
    patches.replace(torch.cuda.CUDAGraph, "__new__", _refusal("CUDA graphs"))
    patches.wrap(torch._C, "_set_sdp_use_math", _keep_plain_attention)
    # RNNs would hand their weights to cuDNN to be flattened.
    patches.replace(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
