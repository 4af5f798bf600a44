"""What releases have made public. Add to these tables; never remove from them."""

import yaml

PUBLIC = """Finding Report RunFailed UsageError Workload assert_close assert_placement assert_same_across_ranks run
    watch Check Code StepView"""
SIGNATURES = {
    "rig:run": "workload=None, **keys",
    "rig:watch": "*, out=None, virtual_gpus=None, timeout=None, warn_after=60, every=1, fail_fast=False, "
    "strict=False, silence=(), promote=(), rank_local=(), require=(), light=False",
    "rig:assert_close": "actual, expected, *, rtol=None, atol=None, equal_nan=False, check_dtype=True",
    "rig:assert_same_across_ranks": "value, *, group=None, rtol=0, atol=0, ignore=()",
    "rig:assert_placement": "value, device=None, *, ignore=()",
    "rig:Report.raise_on_failure": "self",
    "rig:Workload.model": "self",
    "rig:Workload.optimizers": "self, model",
    "rig:Workload.batch": "self, step, rank, world_size",
    "rig:Workload.loss": "self, model, batch",
    "rig:Workload.wrap": "self, model, **ddp_options",
    "rig:Workload.train_step": "self, model, optimizers, batch",
    "rig:Workload.schedulers": "self, optimizers",
    "rig:Workload.scatter": "self, inputs, n",
    "rig:Workload.save": "self, model, optimizers, schedulers, folder",
    "rig:Workload.load": "self, model, optimizers, schedulers, folder",
    "rig:Code": "name, severity, cause, remedy",
    "rig:Check.see": "self, step",
    "rig:Check.finish": "self",
    "rig:Check.finding": "code, message, *, tensor=None, ranks=(), where=None",
    "rig:Check.compared": "number=1",
    "rig:Check.skipped": "what, reason",
    "rig.cli.main:main": "argv=None",
    "rig.virtual:virtual_gpus": "count",
    "rig.workloads.sparse_matrix:SparseMatrix": "coo, layout='coo'",
}
BASES = {"rig:RunFailed": AssertionError, "rig:UsageError": ValueError, "rig.virtual:NotEmulated": Exception}
ATTRIBUTES = {
    "rig:watch": "report __enter__ __exit__",
    "rig:Workload": "batch_dim rank_local",
    "rig:Report": """format verdict expected expect emulated findings checks run losses heat_map earlier final refused
        exit_code modules""",
    "rig:Check": "codes",
    "rig:StepView": "number world_size losses tensors updates",
    # These three are reached only through a StepView, so their paths may change.
    "rig.checks.own.interface:TensorView": "name role shape dtype device layout trainable replicas",
    "rig.checks.own.interface:UpdateView": "rank name optimizer lr settings gradient weights_fingerprint where",
    "rig.checks.own.interface:GradientView": "layout max_abs fingerprint local_norm reduced_norm",
    "rig:Finding": "id caused_by code severity step ranks tensor where message fix",
}

# Stored config.yaml and sweep.json files name these classes in `_target_`.
_DLRM = "tables=4, rows=1000, dim=16, hidden=32, batch_size=64, ids_per_bag=8, sparse_optimizer='sparse_adam', lr=0.01"
_COUNTS = "(20481, 31, 32, 33, 255, 256, 257, 2047, 2048, 2049, 16383, 16384, 16385)"
_TREES = "lengths=(85, 57), hidden=512, batch_size=8, lr=0.001"
_SHARDING = ("table_wise", "row_wise", "column_wise", "data_parallel")
_TORCHREC = f"tables=4, rows=1000, dim=16, hidden=32, batch_size=840, ids_per_bag=8, sharding={_SHARDING}, lr=0.01"
_TWO_TASKS = "rows=101, dim=16, blocks=2, batch_size=32, lr=0.01"
WORKLOADS = {
    "dlrm_torchrec": ("dlrm_torchrec.DlrmTorchrec", _TORCHREC),
    "ids_beyond_table": ("dlrm_torchrec.IdsBeyondTable", _TORCHREC),
    "two_tasks": ("two_tasks.TwoTasks", _TWO_TASKS),
    "two_tasks_skipped_head": ("two_tasks.TwoTasksSkippedHead", _TWO_TASKS),
    "dlrm": ("dlrm.Dlrm", _DLRM),
    "duplicate_indices": ("duplicate_indices.DuplicateIndices", f"counts={_COUNTS}, rows=64, dim=4, lr=0.01"),
    "empty_bags": ("empty_bags.EmptyBags", "rows=4, dim=300, batch_size=8, lr=0.001"),
    "gcn": ("gcn.Gcn", "hidden=16, layout='coo', lr=0.05"),
    "rank_drift": ("rank_drift.RankDrift", "rank=1, from_step=3, batch_size=64, lr=0.01"),
    "skipgram": ("skipgram.SkipGram", "vocabulary=1000, dim=16, negatives=5, batch_size=128, lr=0.01"),
    "sparse_grad_summed": ("reduction_faults.SparseGradSummed", _DLRM),
    "spmm": ("spmm.Spmm", "layout='coo', batch_size=64, lr=0.01"),
    "spmm_attribute": ("spmm_faults.PlainAttribute", "batch_size=64, lr=0.01"),
    "spmm_sparse_buffer": ("spmm_faults.SparseBuffer", "batch_size=64, lr=0.01"),
    "spmm_split_operand": ("spmm_faults.SplitOperand", "lr=0.01"),
    "trees": ("trees.Trees", _TREES),
    "trees_padded_through_data": ("trees.TreesPaddedThroughData", _TREES),
    "unequal_label_counts": ("reduction_faults.UnequalLabelCounts", "batch_size=24, lr=0.01"),
}
SCENARIOS = """cat_grad_shape cat_grad_shape_fixed dlrm_ddp duplicate_indices duplicate_indices_bf16 empty_bags gcn_ddp
    rank_drift skipgram_empty_bag sparse_grad_summed spmm_ddp spmm_ddp_sparse_buffer spmm_dp spmm_dp_attribute
    spmm_dp_split_operand spmm_single unequal_label_counts dlrm_torchrec ids_beyond_table two_tasks_fsdp
    two_tasks_skipped_head"""

# Each is parsed together with --help, which an unknown flag turns into exit 2.
FLAGS = {
    "": """-h | --multirun | -m | --config-dir . | -cd . | --cfg job | -c job | --resolve | --package seed | -p seed
        | --strict | --version""",
    "watch": """--nproc-per-node 2 | --virtual-gpus 2 | --out x | --timeout 1.5 | --warn-after 1.5 | --fail-fast
        | --every 2 | --parity | --parity-args x | --strict | --silence x | --promote x | --rank-local x
        | --require step | --module x | --max-steps 2 | --unprotected | --light""",
    "check": """--nproc-per-node 2 | --virtual-gpus 2 | --out x | --timeout 1.5 | --warn-after 1.5 | --fail-fast
        | --max-steps 2 | --parity-args x | --unprotected | --strict | --silence x | --promote x | --rank-local x
        | --require step | --check x | --module x""",
    "record": """--out x | --like x | --nproc-per-node 2 | --virtual-gpus 2 | --max-steps 2 | --timeout 1.5
        | --unprotected | --module x""",
    "diff": "--to x",
    "report": "--to x | --check x",
    "list": "--config-dir .",
    "explain": "-h | --check x",
}

DEFAULTS = yaml.safe_load("""{
    workload: {}, strategy: ddp, world_size: 2, device: auto, backend: auto, dtype: fp32, autocast: false,
    require: [],
    launcher: local, steps: 10, seed: 0, timeout: 60, out: null, expect: [], strict: false, silence: [], promote: [],
    parity: true, tolerance: null, resume: null, resume_world_size: null, hunt: false, hunt_case: null,
    description: '', light: false}""")
SLURM_DEFAULTS = yaml.safe_load("""{
    partition: null, account: null, qos: null, constraint: null, time: null, mem: null, cpus_per_task: null,
    nodes: null, gpus: null, throttle: null, setup: [], options: {}, dry_run: false, wait: false}""")
OVERRIDES = """strategy=single | strategy=dp | world_size=1024 | device=cuda | device=virtual | device=cpu
    | backend=gloo | backend=nccl | dtype=bf16 autocast=true | dtype=fp16 | launcher=torchrun | steps=1
    | seed=4294967295 | timeout=0.5 | out=x | expect=run.crash | expect=[] | strict=true | promote=gradient.*
    | silence=[placement.needs-gloo,step.*:items.*] | parity=false | tolerance=0.01 | resume=3 | hunt=true
    | hunt_case=one-id/ids:2/row:1/rank:0/table:t | hunt_case=empty | hunt_case=some-empty | hunt_case=padding
    | hunt_case=ends | hunt_case=disjoint | hunt_case=identical | hunt_case=count | description=x
    | strategy=torchrec | strategy=fsdp resume=1 resume_world_size=1
    | workload.rows=100 | +workload.extra=1 | ~workload.dim | workload=gcn | workload._target_=mine.X
    | slurm.partition=p slurm.account=a slurm.qos=q slurm.constraint=c slurm.time=15 slurm.mem=16G
    | slurm.cpus_per_task=2 slurm.nodes=2 slurm.gpus=a100:4 slurm.throttle=1 slurm.setup=hostname
    | slurm.options.exclusive=true | launcher=slurm slurm.wait=true | launcher=slurm slurm.dry_run=true"""

CODES = {
    "error": {
        "placement": """unregistered-tensor wrong-device optimizer-state split-operand split-offsets sparse-buffer
            sparse-parameter sparse-input shapes-differ order-differs sparse-size wrapper-attribute
            collective-operands outputs-differ""",
        "gradient": """activation-resized mismatch invalid-sparse id-out-of-range non-finite stale sparse-unused
            sparse-unsupported dense-unsupported sparse-clipping half-sparse join-sparse undeclared-sparse
            sparse-operation ready-twice divided-again""",
        "reduction": "not-the-mean different-parameters too-late not-the-transpose partial-gradient shared-values",
        "data": "inputs-differ keys-reordered ids-differ",
        "step": """gradients-differ hyperparameters-differ weights-differ state-differs skipped replaced-parameter
            untouched-rows non-finite lost-on-save lost-on-resume shards-scaled-unequally shapes-differ shards-averaged
            wrong-update frozen-updated old-weights update-undone stale-master masked-entries-move""",
        "parity": """replay-differs global-batch-differs wrong-shards wrong-kernel saturated-sum update-differs
            runs-differ setup-differs""",
        "run": "crash raised died stall peer-lost collective-mismatch",
    },
    "warning": {
        "placement": "needs-gloo operands-differ update-lost unsplit-input uninitialised",
        "gradient": "still-scaled unreached turned-dense all-zero discarded dropped not-clipped unattached",
        "step": """unsynchronised not-optimized updated-twice eval-mode setting-ignored never-changed untied
            unfrozen wrong-padding zero-table padding-not-zero schedule-misplaced idle-rows dropout-in-eval""",
        "data": """same-samples repeated-shuffle overlapping-shards repeated-batches columns-reordered datasets-differ
            samples-left-out trained-on-held-out fields-share-rows ids-rounded same-noise repeated-noise
            columns-overlap unlinked-table loss-spike""",
        "parity": "none-gradient one-rank-differs schedule-differs",
        "run": "killed evidence-missing nothing-compared not-checked ended-early not-emulated rig-failed check-failed",
    },
    "note": {"step": "state-split", "run": "approximated aborted-at-exit"},
}

MARKERS = ("distributed", "rig_distributed")
MARKER_OPTIONS = "world_size=2 device='auto' backend='gloo' checks=False timeout=None require=()"
INI_OPTIONS = "rig_distributed_marker"
FIXTURES = "rank world_size device virtual_gpus"

MERGED_KEYS = "format verdict exit_code counts emulated cells"
CELL_KEYS = "folder settings outcome exit_code verdict expected emulated final run findings checks"
RUN_KEYS = "id name strategy world_size device dtype autocast backend torch steps command out nodes attempt"
