"""The built-in models and their data, one file per family. configs/workload/ names them."""
