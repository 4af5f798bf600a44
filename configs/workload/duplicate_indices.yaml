_target_: rig.workloads.duplicate_indices.DuplicateIndices
counts: [20481, 31, 32, 33, 255, 256, 257, 2047, 2048, 2049, 16383, 16384, 16385]  # lookups of one row, by step
rows: 64  # rows in the table, at least 32
dim: 4  # width of a row
lr: 0.01  # SGD's learning rate
