_target_: rig.workloads.empty_bags.EmptyBags
rows: 4  # rows in the table
dim: 300  # width of a row
batch_size: 8  # samples in the global batch, at least 8
lr: 0.001  # of both optimizers
