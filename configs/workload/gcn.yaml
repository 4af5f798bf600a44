_target_: rig.workloads.gcn.Gcn
hidden: 16  # width of the hidden layer
layout: coo  # of the adjacency matrix: coo, csr or csc
lr: 0.05  # Adam's learning rate
