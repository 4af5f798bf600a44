_target_: rig.workloads.two_tasks.TwoTasksSkippedHead
rows: 101  # rows in the table of words
dim: 16  # width of a row and of the blocks
blocks: 2  # residual blocks; FSDP shards each as a unit
batch_size: 32  # samples in the global batch, at least 8
lr: 0.01  # Adam's learning rate
