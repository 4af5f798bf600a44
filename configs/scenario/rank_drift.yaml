# @package _global_
defaults:
  - /workload: rank_drift
  - _self_

description: The learning rate differs on one rank of three
strategy: ddp
world_size: 3
expect: [step.hyperparameters-differ]
