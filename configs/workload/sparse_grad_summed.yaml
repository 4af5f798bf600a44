_target_: rig.workloads.reduction_faults.SparseGradSummed
tables: 4  # sparse EmbeddingBags
rows: 1000  # rows in each table
dim: 16  # width of a row
hidden: 32  # width of the MLPs
batch_size: 64  # samples in the global batch, at least 8
ids_per_bag: 8  # the longest bag; lengths are uniform from 1
sparse_optimizer: sparse_adam  # of the tables: sparse_adam, adagrad or sgd
lr: 0.01  # of both optimizers
