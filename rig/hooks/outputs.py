"""Hands a hook the output of one call of a module."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class _Removal:
    """After an exception torch iterates over a module's dict of hooks itself, so only the last hook may change it."""

    def __init__(self) -> None:
        self.handles: list[RemovableHandle] = []

    def __call__(self, *_: Any) -> None:
        while self.handles:
            self.handles.pop().remove()


def after_call(module: nn.Module, listener: Callable[[object], None]) -> None:
    """Of the call that is beginning, before the script's hooks can replace it. It is `None` if the call raises."""
    removal = next(reversed(module._forward_hooks.values()), None)
    if not isinstance(removal, _Removal):
        removal = _Removal()
        removal.handles.append(module.register_forward_hook(removal, always_call=True))
    removal.handles.append(
        module.register_forward_hook(lambda *call: listener(call[-1]), prepend=True, always_call=True)
    )
