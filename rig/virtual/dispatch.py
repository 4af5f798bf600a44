"""Below autograd: checks each operator's devices and tags its results, in forward and backward alike."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from rig.virtual import collectives, cuda_only, generators, kernels, rules
from rig.virtual.state import NotEmulated, process, thread
from rig.virtual.tags import CPU, adopt, on_gpu, stamp, tag_of, tensors_in

aten = torch.ops.aten


class Operator(NamedTuple):
    names: list[str]
    written: list[str]
    rule: rules.Rule
    cpu_only: frozenset[str]
    foreach: bool
    collective: bool
    random: bool
    composite: bool


@functools.cache
def _describe(op: OpOverload) -> Operator:
    return Operator(
        names=[argument.name for argument in op._schema.arguments],
        written=rules.written_arguments(op),
        rule=rules.rule_for(op),
        cpu_only=kernels.cpu_only_families(op),
        foreach=op.name().startswith("aten::_foreach_"),
        collective=op.namespace in ("c10d", "_c10d_functional", "_dtensor"),
        random=torch.Tag.nondeterministic_seeded in op.tags,
        composite=kernels.is_composite(op),
    )


class DeviceChecks(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under the emulation, and the guard is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not process.count:  # a thread that outlived the emulation
            return func(*args, **kwargs)
        if not isinstance(func, OpOverload):
            raise NotEmulated(f"virtual GPUs cannot follow tensors through the higher-order operator {func.name()}")
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass unwraps itself, and the operator comes back with plain tensors
        with torch._C.DisableTorchFunction():
            if _describe(func).composite:
                return self._decompose(func, args, kwargs)
            return _run(func, args, kwargs)

    def _decompose(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        # Autograd does this, but inference mode skips it. Only the parts of view_as or lstm show which of their
        # operands have to share a device.
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def _run(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    operator = _describe(op)
    arguments = dict(zip(operator.names, args, strict=False), **kwargs)
    if operator.collective:
        return collectives.run(op, args, kwargs)
    if operator.foreach:
        return _run_foreach(op, args, kwargs, arguments)
    if kwargs and getattr(kwargs.get("device"), "type", None) == "cuda":
        raise NotEmulated(f"{op.name()} asked for a real GPU from code that virtual GPUs cannot follow")
    device = operator.rule(op, arguments)
    runs_on = device if thread.target is None else thread.target
    if runs_on is None or runs_on == CPU:
        result = op(*args, **kwargs)
    else:
        if operator.cpu_only:
            kernels.refuse_cpu_only(op, operator.cpu_only, tensors_in(arguments.values()))
        if operator.random:
            with generators.drawing_on(runs_on, arguments.get("generator")):
                result = _run_on_gpu(op, args, kwargs)
        else:
            result = _run_on_gpu(op, args, kwargs)
    if device is None:
        device = _accumulating_on()
    if device is not None and op.overloadpacket is not aten.set_:
        for tensor in tensors_in([result, *(arguments.get(name) for name in operator.written)]):
            adopt(tensor, device)
    if op is aten._pack_padded_sequence.default:
        stamp(result[1], CPU)
    return result


def _run_foreach(op: OpOverload, args: Any, kwargs: dict[str, Any], arguments: rules.Arguments) -> Any:
    devices = rules.foreach_devices(op, arguments)
    if not any(map(on_gpu, devices)):
        result = op(*args, **kwargs)
    elif op is aten._foreach_add_.List and any(tensor.is_sparse for tensor in args[0]):
        result = None
        for pair in zip(*args, strict=True):  # one by one, since the CPU cannot add every kind
            _run_on_gpu(aten.add_.Tensor, pair, kwargs)
    else:
        result = _run_on_gpu(op, args, kwargs)
    for tensor, device in zip(args[0] if result is None else result, devices, strict=False):
        if device is not None:
            adopt(tensor, device)
    return result


def _run_on_gpu(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    process.use_gpu()
    try:
        return cuda_only.KERNELS.get(op, op)(*args, **kwargs)
    except RuntimeError as error:
        if kernels.is_half_sparse_addition(op, error):
            return kernels.add_sparse(op, *args, **kwargs)
        if explained := kernels.explain_failure(op, error):
            raise explained from error
        raise


def _accumulating_on() -> int | None:
    """The device of the parameter whose ``.grad`` is being stored.

    A gradient that C++ made from nothing, like that of an empty lookup, has no operand to take a tag from.
    """
    node = torch._C._current_autograd_node()
    return tag_of(node.variable) if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined]
