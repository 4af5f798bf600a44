# @package _global_
defaults:
  - /workload: gcn
  - _self_

description: A GCN on Zachary's karate club graph
strategy: ddp
world_size: 2
steps: 30
