import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Splats(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.points = nn.Parameter(torch.rand(count, 3))

    def forward(self, pixels, centre):
        ids = ((self.points[:, :2].detach() - centre).abs().amax(1) < 0.3).nonzero().flatten()
        seen = self.points[ids]
        falloff = (-(pixels[:, None] - seen[:, :2]).square().sum(2) / 0.01).exp()
        return falloff @ seen[:, 2], ids


@torch.no_grad()
def densify(model, opt, count=6):
    old = model.points
    by_opacity = old[:, 2].abs().argsort()
    rows = torch.cat([by_opacity[count:].sort().values, by_opacity[-count - 2 :]])
    new = nn.Parameter(old[rows])
    if old.grad is not None:
        new.grad = old.grad[rows]
    opt.state[new] = {k: v[rows] if k != "step" else v for k, v in opt.state.pop(old).items()}
    opt.param_groups[0]["params"] = [new]
    model.points = new


model = Splats(48)
opt = torch.optim.SparseAdam(model.parameters(), lr=0.01)
for step in range(12):
    centre = 0.25 + 0.5 * torch.rand(2)
    pixels = centre + 0.4 * (torch.rand(64, 2) - 0.5)
    image, ids = model(pixels, centre)
    loss = F.mse_loss(image, (3 * pixels).sin().prod(1))
    loss.backward()
    refine = step in (4, 8)
    if refine and not FIXED:
        densify(model, opt)
    grad = model.points.grad
    model.points.grad = torch.sparse_coo_tensor(ids[None], grad[ids], grad.shape)
    opt.step()
    opt.zero_grad()
    if refine and FIXED:
        densify(model, opt)
print(f"loss {loss.item():.4f}, {len(model.points)} points")
