"""The Workload class, and how its model, optimizers and batches are built."""
