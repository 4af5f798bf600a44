_target_: rig.workloads.spmm_faults.PlainAttribute
batch_size: 64  # samples in the global batch, at least 8
lr: 0.01  # Adam's learning rate
