"""Lets hooks run where `torch.compile` breaks its graph anyway.

Dynamo compiles each frame that starts under a compiled call, so a hook that runs between two graphs would find
`is_compiling()` true, and do nothing. These functions make dynamo skip a frame. Unlike `torch.compiler.disable`
they break no graph: where dynamo can inline the function, it still does.
"""

from typing import Any, TypeVar

import torch

from rig.patching import Function, Patches

_Function = TypeVar("_Function", bound=Function)

_frames: Any = torch._C._dynamo.eval_frame
_SKIP, _DEFAULT = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT


def uncompiled(function: _Function) -> _Function:
    """Neither the function's frame nor any under it is compiled."""
    function.__code__ = function.__code__.replace()  # the mark is on the code, which wrappers share
    _set(function, _SKIP, _SKIP)
    return function


def uncompiled_itself(function: _Function) -> _Function:
    """The function's frame is not compiled, and what it calls still is."""
    _set(function, _SKIP, _DEFAULT)
    return function


def leave_uncompiled_itself(patches: Patches, function: Function) -> None:
    """`uncompiled_itself` for a function of torch's, until `patches` closes."""
    patches.callback(_set, uncompiled_itself(function), _DEFAULT, _DEFAULT)


def _set(function: Function, itself: Any, callees: Any) -> None:
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(itself, callees))
