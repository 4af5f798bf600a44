"""Layout-aware reading of tensors. Nothing here densifies or changes a tensor."""
