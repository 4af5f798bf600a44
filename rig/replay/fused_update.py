"""The optimizer replay of a table that FBGEMM updates during backward.

Such a table never has a gradient. So its update is compared with the one that shard replay's gradient gives.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rig import devices
from rig.replay.replay import NotApplicable
from rig.replay.tolerance import measure, norm
from rig.replay.unsharded_torchrec import FusedSettings
from rig.store.measurements import Difference

_SGD, _ADAGRAD, _ROW_WISE = "exact_sgd", "exact_adagrad", "exact_row_wise_adagrad"


@dataclass
class FusedUpdate:
    name: str
    settings: set[FusedSettings]  # of its shards
    passes: int  # each backward pass makes an update
    weights: tuple[Tensor, Tensor]  # before and after the step
    sums: tuple[Tensor | None, Tensor | None]  # Adagrad's sums of squares, likewise

    def compare(self, gradient: Tensor | None, relative: float) -> Difference:
        """`gradient` is sparse and coalesced."""
        settings, (old, new), (old_sums, new_sums) = self._known_settings(), self.weights, self.sums
        with devices.current.suspended():
            gradient = gradient.cpu() if gradient is not None else None
            used = gradient.indices()[0] if gradient is not None else torch.zeros(0, dtype=torch.int64)
            rows = torch.cat([(old != new).any(1).nonzero().flatten(), used]).unique()
            values = torch.zeros(len(rows), old.shape[1], dtype=torch.float64)
            if gradient is not None:
                values[torch.searchsorted(rows, used)] = gradient.values()
            sums = None if old_sums is None else old_sums[rows].double()
            wanted, added = _update(settings, values, sums)
            # Adagrad divides by the gradient's size, and so amplifies the rounding error of one that is nearly zero.
            noise = relative / 10 * norm(values) / math.sqrt(max(1, values.numel()))
            amplified = norm(_update(settings, values + noise, sums)[0] - _update(settings, values - noise, sums)[0])
            eps, found = torch.finfo(old.dtype).eps, new[rows].double() - old[rows]
            if not math.isfinite(norm(found) + norm(wanted)):
                raise NotApplicable("it is not finite")
            difference = measure(self.name, found, wanted, relative * norm(wanted) + amplified + eps * norm(old[rows]))
            difference.what = "update"
            if sums is not None and new_sums is not None:
                found = new_sums[rows].double() - sums
                of_state = measure(self.name, found, added, 2 * relative * norm(added) + eps * norm(sums + added))
                # Adagrad's update hardly shows a gradient of the wrong scale, and its sums do.
                if of_state.exceeds and (not difference.exceeds or of_state.error > difference.error):
                    difference, of_state.what = of_state, "optimizer state momentum1"
            difference.rows = rows[difference.rows].tolist()
        return difference

    def _known_settings(self) -> FusedSettings:
        if len(self.settings) != 1:
            raise NotApplicable("the fused optimizers of its shards have different settings")
        [settings] = self.settings
        if settings.optimizer not in (_SGD, _ADAGRAD, _ROW_WISE) or not settings.plain:
            raise NotApplicable("the reference has only SGD, Adagrad and row-wise Adagrad, without decay or clipping")
        if self.weights[0].dtype != torch.float32:
            raise NotApplicable("FBGEMM rounds the update of a half-precision table at random")
        if settings.optimizer == _ROW_WISE and not settings.whole_rows:
            raise NotApplicable("row-wise Adagrad has a sum for each column-wise shard, where one process has one")
        return settings


def _update(settings: FusedSettings, gradient: Tensor, sums: Tensor | None) -> tuple[Tensor, Tensor]:
    """What is added to the weights, and to the sums of squares."""
    squares = gradient.square()
    if settings.optimizer == _ROW_WISE:
        squares = squares.mean(1, keepdim=True).expand_as(gradient)
    divisor = 1.0 if sums is None else ((sums + squares).sqrt() + settings.eps).clamp(min=1e-300)
    return -settings.lr * gradient / divisor, squares
