_target_: rig.workloads.reduction_faults.UnequalLabelCounts
batch_size: 24  # sentences in the global batch, at least 8
lr: 0.01  # Adam's learning rate
