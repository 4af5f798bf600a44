# @package _global_
defaults:
  - /workload: skipgram
  - _self_

description: Skip-gram with sparse and dense tables, and a lookup with no indices
strategy: ddp
world_size: 2
