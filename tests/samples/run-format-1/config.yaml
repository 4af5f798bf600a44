# @package _global_
workload:
  _target_: rig.workloads.rank_drift.RankDrift
  rank: 1
  from_step: 3
  batch_size: 64
  lr: 0.01
strategy: ddp
world_size: 3
device: auto
backend: auto
dtype: fp32
autocast: false
launcher: local
steps: 5
seed: 0
timeout: 60.0
out: null
expect:
- step.hyperparameters-differ
strict: false
silence: []
promote: []
description: The learning rate differs on one rank of three
