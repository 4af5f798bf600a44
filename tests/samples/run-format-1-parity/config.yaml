# @package _global_
workload:
  _target_: rig.workloads.reduction_faults.SparseGradSummed
  tables: 4
  rows: 1000
  dim: 16
  hidden: 32
  batch_size: 64
  ids_per_bag: 8
  sparse_optimizer: sparse_adam
  lr: 0.01
strategy: ddp
world_size: 2
device: auto
backend: auto
dtype: fp32
autocast: false
launcher: local
steps: 3
seed: 0
timeout: 60.0
out: null
expect:
- parity.replay-differs
strict: false
silence: []
promote: []
parity: true
tolerance: null
resume: 1
hunt: false
hunt_case: null
description: A communication hook sums the sparse gradients instead of averaging them
slurm:
  partition: null
  account: null
  qos: null
  time: null
  nodes: null
  gpus: null
  cpus_per_task: null
  mem: null
  constraint: null
  throttle: null
  setup: []
  options: {}
  dry_run: false
  wait: false
