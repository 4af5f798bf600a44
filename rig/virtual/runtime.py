"""The functions of ``torch.cuda`` and ``torch.accelerator``, the profilers, and ``torch.compile``."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
import torch._dynamo  # it probes CUDA as it loads, so it has to load before the emulation answers
import torch.backends.cudnn
import torch.cuda.profiler
from torch.autograd import profiler

from rig.patching import Function, Patches
from rig.virtual.state import NotEmulated, note, process, thread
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
    if _exchange_device(device if isinstance(device, int) else _index(device)) >= 0:
        process.use_gpu()  # a DeviceMesh chooses the device unless CUDA is initialised


def _synchronize(device: Any = None) -> None:
    _index(device)


def _unmeasured(answer: Callable[[], Any]) -> Function:
    def measure(*args: Any, **kwargs: Any) -> Any:
        note("GPU memory", "is not counted: the statistics read zero, and nothing runs out of memory")
        return answer()

    return measure


def not_emulated(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotEmulated(f"virtual GPUs cannot imitate {what}")

    return refuse


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


_CUDA_AND_ACCELERATOR: dict[str, Function] = {
    **dict.fromkeys(_IGNORED, do_nothing),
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

_CUDA: dict[str, Function] = {
    "is_initialized": lambda: process.initialized and not process.bad_fork,
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": lambda: False,
    "can_device_access_peer": lambda device, peer_device: _index(device) != _index(peer_device),
    "get_device_properties": lambda device=None: Properties(uuid=f"virtual-{_index(device)}"),
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": _exchange_device,
    "_lazy_call": lambda callable, **kwargs: callable(),
    # Everything that would reach the driver, from Python or C++, comes through here first.
    "_lazy_init": not_emulated("this call, which needs the CUDA driver"),
}


def _get_rng_state(device: Any = "cuda") -> torch.Tensor:
    return torch.cuda.default_generators[_index(device)].get_state()


def _keep_plain_attention(original: Callable[[bool], None], enabled: bool) -> None:
    if not enabled:
        note("the choice of attention kernels", "is ignored, so the run does not show whether CUDA has a suitable one")
    original(True)


def _compile(original: Function, *args: Any, **kwargs: Any) -> Any:
    note("torch.compile", "compiled nothing: the code ran eagerly")
    # The wrapper stays, since it shows in the keys of a state_dict.
    return original(*args, **{**kwargs, "backend": "eager", "mode": None, "options": None})


def _skip_profiling(*args: Any, **kwargs: Any) -> None:
    note("profiling", "records nothing of the GPUs")


def _profile_the_cpu(original: Function, *args: Any, **kwargs: Any) -> None:
    if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda":
        _skip_profiling()
        kwargs |= {"use_device": None, "use_cpu": True}
    original(*args, **kwargs)


def _replace_present(patches: Patches, owner: Any, replacements: Mapping[str, Function]) -> None:
    """For public functions that only some versions of torch have."""
    for name, replacement in replacements.items():
        if hasattr(owner, name):
            patches.replace(owner, name, replacement)


def install(patches: Patches) -> None:
    _replace_present(patches, torch.cuda, _CUDA_AND_ACCELERATOR)
    _replace_present(patches, torch.accelerator, _CUDA_AND_ACCELERATOR)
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
    _replace_present(patches, torch.cuda.nvtx, dict.fromkeys(["range_push", "range_pop", "mark"], do_nothing))
    patches.replace(torch.cuda.CUDAGraph, "__new__", not_emulated("CUDA graphs"))
    patches.wrap(torch._C, "_set_sdp_use_math", _keep_plain_attention)
    # RNNs would hand their weights to cuDNN to be flattened.
    patches.replace(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    patches.enter_context(torch.compiler.set_stance("force_eager"))  # it would generate code for real GPUs
    patches.wrap(torch, "compile", _compile)
    patches.wrap(profiler.profile, "__init__", _profile_the_cpu)
    _replace_present(patches, profiler.emit_nvtx, dict.fromkeys(["__enter__", "__exit__"], _skip_profiling))
    _replace_present(patches, torch.cuda.profiler, dict.fromkeys(["start", "stop"], _skip_profiling))
    snapshots = dict.fromkeys(["_record_memory_history", "_dump_snapshot"], _skip_profiling)
    _replace_present(patches, torch.cuda.memory, snapshots)
