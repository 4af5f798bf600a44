"""The hooks for each wrapper that spreads a model over devices. To support another one, add a file and list it here."""

from rig.hooks.adapters.data_parallel import DataParallelAdapter
from rig.hooks.adapters.ddp import DDPAdapter
from rig.hooks.adapters.torchrec import TorchRecAdapter

ADAPTERS = (DDPAdapter, DataParallelAdapter, TorchRecAdapter)
