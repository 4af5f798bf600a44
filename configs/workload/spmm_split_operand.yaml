_target_: rig.workloads.spmm_faults.SplitOperand
lr: 0.01  # Adam's learning rate
