"""Python code that autograd calls: backward functions, tensor hooks and saved-tensor hooks."""

from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel._functions import Broadcast

from rig.patching import Function, Patches
from rig.virtual.modes import covered, covering, suspended
from rig.virtual.state import thread
from rig.virtual.tags import CPU, adopt, tag_of, tensors_in


def _run_engine(original: Function, *args: Any, **kwargs: Any) -> Any:
    # torch took the function mode off to let it handle backward(), and the engine passes on what it finds.
    with covered():
        return original(*args, **kwargs)


def _apply_on_device(original: Function, node: Any, *grads: Any) -> Any:
    """CUDA's engine runs a node with its gradient's device as the current one."""
    if node._forward_cls is Broadcast:
        for position, grad in enumerate(grads):
            if grad is not None:  # C++ fills in zeros for the parameters that a replica did not use
                adopt(grad, node.target_gpus[position // node.num_inputs])
    before = thread.device
    tags = (tag_of(grad) for grad in tensors_in(grads))
    thread.device = next((tag for tag in tags if tag is not None and tag != CPU), before)
    try:
        return original(node, *grads)
    finally:
        thread.device = before


def _push_saved_tensor_hooks(original: Function, pack: Any, unpack: Any) -> None:
    # Packing happens inside an operator, where the function mode is off; save_on_cpu reads the device there.
    own = getattr(pack, "__module__", None) == torch.utils.checkpoint.__name__
    original(pack if own else covering(pack), unpack)


def _describe_for_checkpoint(original: Function, tensor: torch.Tensor) -> Any:
    # Checkpointing compares a device read with the function mode off to one read with it on.
    with suspended():
        return original(tensor)


def install(patches: Patches) -> None:
    patches.wrap(torch.autograd, "_engine_run_backward", _run_engine)
    patches.wrap(BackwardCFunction, "apply", _apply_on_device)
    if hasattr(BackwardCFunction, "apply_boxed"):
        patches.wrap(BackwardCFunction, "apply_boxed", _apply_on_device)
    patches.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", _push_saved_tensor_hooks)
    patches.wrap(torch.utils.checkpoint, "_default_meta_extractor", _describe_for_checkpoint)
