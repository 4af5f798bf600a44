_target_: rig.workloads.rank_drift.RankDrift
rank: 1  # the rank that halves its learning rate
from_step: 3  # the first step with the halved rate, at least 1
batch_size: 64  # samples in the global batch, at least 8
lr: 0.01  # Adam's learning rate
