"""torch's functions that clip gradients."""

from collections.abc import Callable
from typing import Any

from torch import nn

from rig.hooks.recorder import around
from rig.patching import Patches

_FUNCTIONS = ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_")


def before_clipping(patches: Patches, listener: Callable[[Any], None]) -> None:
    """`listener` gets the limit. It may be told twice of one clipping, since the first function calls the second."""

    def clip(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        listener(args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value")))
        return original(*args, **kwargs)

    for name in _FUNCTIONS:
        around(patches, nn.utils, name, clip)
