"""torch's nn.Transformer, which has its batch on dim 1.

python -m rig workload._target_=examples.sequence_model.Reversal strategy=dp
"""

import torch
import torch.nn.functional as F
from torch import nn

import rig


class Reversal(rig.Workload):
    """It learns to reverse sequences of 6 vectors."""

    batch_dim = 1

    def model(self):
        return nn.Transformer(d_model=8, nhead=2, num_encoder_layers=1, num_decoder_layers=1, dim_feedforward=16)

    def optimizers(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.003)

    def batch(self, step, rank, world_size):
        source = torch.randn(6, 12, 8, generator=torch.Generator().manual_seed(step))[:, rank::world_size]
        return source, source.flip(0), nn.Transformer.generate_square_subsequent_mask(5)

    def loss(self, model, batch):
        source, target, mask = batch
        return F.mse_loss(model(source, target[:-1], None, mask).float(), target[1:].float())

    def scatter(self, inputs, n):
        """DataParallel would cut the mask along dim 1 too."""
        source, target, *masks = inputs
        return [(*share, *masks) for share in zip(source.chunk(n, 1), target.chunk(n, 1), strict=True)]
