# @package _global_
workload:
  _target_: rig.workloads.spmm_faults.SplitOperand
  lr: 0.01
strategy: dp
world_size: 4
device: auto
backend: auto
dtype: fp32
autocast: false
launcher: local
steps: 10
seed: 0
timeout: 60.0
out: null
expect:
- placement.split-operand
- placement.unregistered-tensor
strict: false
silence: []
promote: []
parity: true
tolerance: null
resume: null
hunt: false
hunt_case: null
description: DataParallel splits a product's operand, and the matrix stays on cuda:0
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
