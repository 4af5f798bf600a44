"""Virtual GPUs: devices named ``cuda:i`` on a CPU, on which torch's own multi-GPU code runs unchanged."""

from rig.virtual.activation import self_test, virtual_gpus
from rig.virtual.modes import suspended
from rig.virtual.state import NotEmulated, UnsupportedTorch, is_active
from rig.virtual.tags import device_of

__all__ = ["NotEmulated", "UnsupportedTorch", "device_of", "is_active", "self_test", "suspended", "virtual_gpus"]
