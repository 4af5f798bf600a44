"""Names compiled code as not checked, and lets hooks run where `torch.compile` breaks its graph anyway.

Dynamo takes up each frame that starts under a compiled call, so a hook that runs between two graphs would find
`is_compiling()` true, and do nothing. The functions here take a frame away from dynamo. Unlike `torch.compiler.disable`
they break no graph: where dynamo can inline the function, it still does.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.modules import module as modules

from rig.hooks.recorder import Recorder, around, paused
from rig.patching import Patches

_Function = TypeVar("_Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame
_SKIP, _DEFAULT = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT


class CompileHooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def install(self, patches: Patches) -> None:
        around(patches, torch, "compile", self._compile)
        around(patches, torch.export, "export", _export)
        if dynamo := sys.modules.get("torch._dynamo.eval_frame"):  # code may have been compiled already
            _allow_global_hooks()
            around(patches, dynamo, "_callback_from_stance", self._enter)

    def _compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _allow_global_hooks()
        self._note()
        return original(*args, **kwargs)

    def _enter(self, original: Callable[..., Any], callback: Any) -> Any:
        """Each call of a compiled function passes here. So do those of a disabled one, with no callback."""
        if callback:
            self._note()
        return original(callback)

    def _note(self) -> None:
        for family in ("placement", "gradient", "data"):
            self._recorder.unchecked(family, "the inside of compiled regions", "hooks there would break the graph")


def _export(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A strict export fails while any global module hook is registered, so the rig's are taken out meanwhile."""
    with Patches() as patches, paused():
        for hooks in (modules._global_forward_pre_hooks, modules._global_forward_hooks):
            for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("rig.hooks")]:
                patches.callback(hooks.__setitem__, key, hooks.pop(key))
        return original(*args, **kwargs)


def _allow_global_hooks() -> None:
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")


def uncompiled(function: _Function) -> _Function:
    """Neither the function's frame nor any under it is compiled."""
    function.__code__ = function.__code__.replace()  # the mark is on the code, which wrappers share
    _set(function, _SKIP, _SKIP)
    return function


def uncompiled_itself(function: _Function) -> _Function:
    """The function's frame is not compiled, and what it calls still is."""
    _set(function, _SKIP, _DEFAULT)
    return function


def leave_uncompiled_itself(patches: Patches, function: Callable[..., Any]) -> None:
    """`uncompiled_itself` for a function of torch's, until `patches` closes."""
    patches.callback(_set, uncompiled_itself(function), _DEFAULT, _DEFAULT)


def _set(function: Callable[..., Any], itself: Any, callees: Any) -> None:
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(itself, callees))
