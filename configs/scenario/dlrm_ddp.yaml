# @package _global_
defaults:
  - /workload: dlrm
  - _self_

description: Sparse EmbeddingBags with jagged power-law ids, an MLP and two optimizers
strategy: ddp
world_size: 2
