"""A constant sparse matrix that works with `.to()`, `state_dict`, DataParallel and DDP."""

import torch
from torch import Tensor, nn

# The backward pass multiplies by the transpose, so BSR and BSC each need a BSC product, and torch has none on a CPU.
LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}


class SparseMatrix(nn.Module):
    """Multiplies its input from the left.

    The buffers are dense, since DDP cannot broadcast a sparse buffer and DataParallel cannot copy a compressed one.
    """

    indices: Tensor
    values: Tensor

    def __init__(self, coo: Tensor, layout: str = "coo") -> None:
        super().__init__()
        coo = coo.coalesce()
        self.register_buffer("indices", coo.indices().clone())
        self.register_buffer("values", coo.values().clone())
        self.shape = tuple(coo.shape)
        self.layout = layout

    def forward(self, dense: Tensor) -> Tensor:
        # Only some layouts and devices have half-precision kernels, and autocast breaks sparse.mm's backward.
        with torch.autocast(dense.device.type, enabled=False):
            coo = torch.sparse_coo_tensor(
                self.indices, self.values.float(), self.shape, is_coalesced=True, check_invariants=False
            )
            product: Tensor = torch.sparse.mm(coo.to_sparse(layout=LAYOUTS[self.layout]), dense.float())
        return product.to(dense.dtype)
