_target_: rig.workloads.dlrm_torchrec.DlrmTorchrec
tables: 4  # tables in the EmbeddingBagCollection
rows: 1000  # rows in each table
dim: 16  # width of a row, a multiple of 4
hidden: 32  # width of the MLPs
batch_size: 840  # samples in the global batch; row-wise sharding under gloo needs a multiple of world_size
ids_per_bag: 8  # the longest bag; lengths are uniform from 1
sharding: [table_wise, row_wise, column_wise, data_parallel]  # the tables take these in turn
lr: 0.01  # of all optimizers
