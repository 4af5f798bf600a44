"""What the hooks and the replays need to know about devices, whether they are real or emulated.

Use `devices.current` at the moment of the call and do not keep it: a script can start the emulator at any time.
"""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

_NOTHING_TO_SUSPEND = nullcontext()


class EmulationError(RuntimeError):
    """A failure of the emulator, and not of the program that runs on it."""


class Devices:
    """Real devices. The emulator sets `current` to a subclass for as long as it runs."""

    emulated = False

    def device_of(self, tensor: Tensor) -> str:
        """The device that the user's code sees, such as "cpu" or "cuda:1"."""
        return str(tensor.device)

    def suspended(self) -> AbstractContextManager[None]:
        """Switch the emulator off in this thread, so that the rig can compute with tensors of any device."""
        return _NOTHING_TO_SUSPEND

    def place_like(self, copy: Tensor, original: Tensor) -> Tensor:
        """Give `copy` the device of `original`. A copy that is made under `suspended()` has no emulated device."""
        return copy


current = Devices()
