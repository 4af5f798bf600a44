# The keys and their defaults. A scenario overrides these, and the command line overrides both.
workload: {}      # _target_ (the dotted name of a rig.Workload) and its constructor's arguments
strategy: ddp     # single, dp, ddp, fsdp or torchrec
world_size: 2     # ranks, or replicas under dp; always 1 under single
device: auto      # auto, cuda, virtual or cpu
backend: auto     # auto, gloo or nccl
dtype: fp32       # fp32, bf16 or fp16
autocast: false   # keep the weights in fp32 and compute in dtype
launcher: local   # local, torchrun or slurm
steps: 10         # training steps
seed: 0           # seeds Python, numpy and torch
timeout: 60       # seconds without progress on any rank, after which the run is stopped
out: null         # the run's folder; null is a fresh one
light: false      # read a rotating share of each large tensor's rows at most steps
parity: true      # compare each step with references that one process computes
tolerance: null   # the relative error that parity allows; null derives it from the dtype
resume: null      # save and restore before this step, and require that the step gives the same result
resume_world_size: null  # under fsdp and torchrec, also load that checkpoint with this smaller number of ranks
hunt: false       # look for ids that break the model's lookups
hunt_case: null   # replay one case that a hunt found
description: ""   # a scenario's line in `rig list`
slurm:            # for launcher=slurm; null leaves the choice to the cluster
  partition: null
  account: null
  qos: null
  time: null      # minutes, or [DAYS-]HOURS:MINUTES:SECONDS
  nodes: null     # how many nodes a run with several ranks uses
  gpus: null      # COUNT, TYPE or TYPE:COUNT for one run; the count defaults to world_size
  cpus_per_task: null
  mem: null       # for each node, such as 16G
  constraint: null
  throttle: null  # the most cells that run at once
  setup: []       # shell lines that come first, such as `module load cuda`
  options: {}     # any further sbatch option, as NAME: VALUE, or NAME: true for a flag
  dry_run: false  # write the scripts, and submit nothing
  wait: false     # wait, and exit with the verdict
expect: []        # the error codes that a known-fault scenario must reproduce
strict: false     # make every warning an error
silence: []       # warnings to drop: CODE or CODE:TENSOR, as glob patterns
promote: []       # warnings to make errors, in the same form
require: []       # families that must be checked, or there is no verdict
check: []         # modules that hold your own checks: dotted names or .py paths
