"""Notices the collectives that a script issues itself, and the autograd node that each belongs to."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Literal

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.distributed import distributed_c10d

from rig.hooks import frames
from rig.hooks.recorder import around
from rig.patching import Function, Patches

Kind = Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "to_one", "send", "receive"]
Ranks = tuple[int, ...]
Node = Any  # of autograd's graph
Guard = Callable[[], AbstractContextManager[object]]

# By kind, the functions whose first argument gets the result or is sent. Not every version of torch has them all.
_IN_PLACE: dict[Kind, str] = {
    "all_reduce": "all_reduce all_reduce_coalesced",
    "reduce_scatter": "reduce_scatter reduce_scatter_single reduce_scatter_tensor _reduce_scatter_base",
    "all_gather": "all_gather all_gather_single all_gather_into_tensor _all_gather_base",
    "all_to_all": "all_to_all all_to_all_single scatter",  # a scatter from each rank in turn makes an all-to-all
    "broadcast": "broadcast",
    "to_one": "gather reduce",
    "send": "send isend",
    "receive": "recv irecv",
}
_FROM_SECOND = ("reduce_scatter", "all_gather", "all_to_all")  # their second argument is the input
_FUNCTIONAL: dict[Kind, str] = {
    "all_reduce": "all_reduce",
    "reduce_scatter": "reduce_scatter_single reduce_scatter_tensor reduce_scatter_tensor_autograd",
    "all_gather": "all_gather_single all_gather_tensor all_gather_tensor_autograd",
    "all_to_all": "all_to_all_single all_to_all_single_autograd",
}
# The files between a caller and its collective, where the first is for a backward pass of torch's own.
_DIFFERENTIABLE = "torch/distributed/nn/functional.py"
_PLUMBING = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/c10d_logger.py",
    "torch/distributed/_functional_collectives.py",
    "typing_extensions.py",
    "warnings.py",
)
_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__


class Call(Struct, kw_only=True):
    """It holds the script's tensors, so a listener must not keep it."""

    kind: Kind
    ranks: Ranks
    tensors: list[Tensor]
    """Those that get the result, or else those that are sent."""
    sent: Sequence[Tensor] = ()
    """Its inputs, if gradients are being recorded and it writes the result to other tensors."""
    peer: int | None = None
    work: object = None
    """If it is asynchronous, its handle."""
    functional: bool = False
    node: Node = None
    """The node whose forward or backward pass issued it, or that made its operand."""
    since: int = 0
    """If it changed the node's result in place, the next node's sequence number. Earlier nodes used the old values."""
    backward: bool = False
    function: Any = None
    """The class of the autograd Function whose `forward` issued it."""


class Collectives:
    """Those of DDP, FSDP, DTensor and TorchRec are left out. `guard` surrounds all that is done for a call."""

    def __init__(self, listeners: list[Callable[[Call], None]], guard: Guard = nullcontext) -> None:
        self._listeners, self._guard, self._inside = listeners, guard, threading.local()
        self.compiled: bool | None = False
        """Whether a compiled graph holds collectives, of which no listener hears. `None` if that is not known."""

    def install(self, patches: Patches) -> None:
        self._patch(patches, _IN_PLACE, distributed_c10d)
        patches.after_import("torch.distributed._functional_collectives", partial(self._patch, patches, _FUNCTIONAL))
        patches.after_import("torch._dynamo.output_graph", partial(self._follow_compiler, patches))

    def _follow_compiler(self, patches: Patches, module: ModuleType) -> None:
        if hooked := hasattr(module.OutputGraph, "call_user_compiler"):
            patches.wrap(module.OutputGraph, "call_user_compiler", self._compile)
        if not hooked or has_compiled():
            self.compiled = None

    def _compile(self, original: Function, output: object, gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        graphs = (each.graph for each in gm.modules() if isinstance(each, torch.fx.GraphModule))
        if any("c10d" in str(node.target) for graph in graphs for node in graph.nodes):
            self.compiled = True
        return original(output, gm, *args, **kwargs)

    def _patch(self, patches: Patches, functions: dict[Kind, str], module: ModuleType) -> None:
        for kind, names in functions.items():
            for name in (each for each in names.split() if hasattr(module, each)):
                parameters = list(inspect.signature(getattr(module, name)).parameters)
                around(patches, module, name, partial(self._call, kind, parameters, functions is _FUNCTIONAL))

    def _call(
        self, kind: Kind, parameters: list[str], functional: bool, original: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(self._inside, "call", False) or not _is_own(sys._getframe(1)):
            return original(*args, **kwargs)
        given = dict(zip(parameters, args, strict=False)) | kwargs
        operand, recording = given.get(parameters[0]), torch.is_grad_enabled()
        made_by = operand.grad_fn if recording and type(operand) is Tensor else None  # the call may replace it
        self._inside.call = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._inside.call = False
        with self._guard():
            tensors = _tensors(result if functional else operand)
            if tensors and len(ranks := _ranks(given.get("group"), functional)) > 1:
                call = Call(kind=kind, ranks=ranks, tensors=tensors, peer=_peer(given), functional=functional)
                call.work = result if isinstance(result, dist.Work) else None
                if recording and not functional and kind in _FROM_SECOND:
                    call.sent = _tensors(given.get(parameters[1]))
                _locate(call, result.grad_fn if functional else made_by, recording)
                for listener in self._listeners:
                    listener(call)
        return result


def running_functions() -> Iterator[tuple[Any, Node]]:
    """The autograd Functions whose `forward` is running, innermost first. One with `setup_context` has no node yet."""
    inner = sys._getframe(0)
    try:
        while (frame := inner.f_back) is not None:
            if frame.f_code is _APPLY:
                first = inner.f_locals.get(next(iter(inner.f_code.co_varnames), ""))
                first = first[0] if type(first) is tuple and first else first  # a decorator's `*args`
                yield frame.f_locals["cls"], first if isinstance(first, BackwardCFunction) else None
            inner = frame
    finally:
        del inner  # this frame in its own variable would be a cycle


def ranks_in(group: dist.ProcessGroup | None) -> Ranks:
    """In ascending order. `None` is the default group."""
    return tuple(sorted(dist.get_process_group_ranks(group or dist.group.WORLD)))


def running_node() -> Node:
    return torch._C._current_autograd_node()


def has_compiled() -> bool:
    """Whether torch.compile has made any graph in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and bool(utils.counters.get("stats", {}).get("unique_graphs"))


def is_in_graph(node: Node) -> bool:
    return any(each is not None for each, _ in node.next_functions)


def _tensors(held: object) -> list[Tensor]:
    return [each for each in (held if isinstance(held, list | tuple) else [held]) if isinstance(each, Tensor)]


def _locate(call: Call, made_by: Node, recording: bool) -> None:
    running = running_node()
    for depth, (function, node) in enumerate(running_functions()):
        if running is None if node is None else is_in_graph(node):
            call.node, call.function = node, None if depth else function
            return
    if made_by is not None:
        call.node, call.since = made_by, 0 if call.functional else torch._C._autograd._get_sequence_nr()
    elif running is not None and not recording:
        call.node, call.backward = running, True


def _is_own(frame: FrameType | None) -> bool:
    while frame is not None:
        if (own := _issuer(frame.f_code.co_filename)) is not None:
            return own
        frame = frame.f_back
    return False


@cache
def _issuer(filename: str) -> bool | None:
    """Whether code in this file counts as the script's. `None`: its caller decides."""
    if filename.endswith(_DIFFERENTIABLE):
        return True
    if filename.endswith(_PLUMBING) or (owner := frames.owner(filename)) == "rig":
        return None
    return owner != "torch" and not (owner == "library" and "torchrec" in Path(filename).parts)


def _ranks(group: Any, functional: bool) -> Ranks:
    if functional and not isinstance(group, dist.ProcessGroup):
        if isinstance(group, str):
            group = torch._C._distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
        else:
            _, ranks, size = sys.modules["torch.distributed._functional_collectives"]._expand_group(group)
            start = ranks.index(dist.get_rank()) // size * size
            return tuple(ranks[start : start + size])
    # A rank outside the group has a number in its place, and torch knows nothing of a group that was made directly.
    key: Any = dist.group.WORLD if group is None else group
    return tuple(distributed_c10d._world.pg_group_ranks.get(key, ()))


def _peer(given: dict[str, Any]) -> int | None:
    for name in ("dst", "src"):
        if given.get(name) is not None:
            return int(given[name])
        if (in_group := given.get(f"group_{name}")) is not None:
            return dist.get_global_rank(given.get("group") or distributed_c10d._get_default_group(), in_group)
    return None
