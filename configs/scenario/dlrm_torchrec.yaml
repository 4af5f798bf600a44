# @package _global_
defaults:
  - /workload: dlrm_torchrec
  - _self_

description: The DLRM with table-, row- and column-wise and replicated tables; needs TorchRec
strategy: torchrec
world_size: 2
