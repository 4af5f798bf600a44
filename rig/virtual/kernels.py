"""Operators that have a kernel on only one of the CPU and CUDA.

A CPU build's dispatcher knows nothing of CUDA, but every build ships the table that its kernels were generated from.
"""

import re
from pathlib import Path

import torch
import torchgen  # type: ignore[import-untyped]
from torch import Tensor
from torch._ops import OpOverload

from rig.virtual.state import NotEmulated

TABLE = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"

# The other dense CPU-only operators are what a portable one, such as conv3d or lstm, picks when it sees a CPU tensor.
_PUBLIC_DENSE = re.compile(r"histogram|spdiags")
_CPU_LIMIT = re.compile(
    r"not implemented for '(Half|BFloat16|ComplexHalf|Float8\w+)'|(on|for) (the )?CPU\b.*not (implemented|supported)"
    r"|not (implemented|supported)\b.* (on|for) (the )?CPU\b|\bMKL\b",
)
_HALF_SPARSE_ADDITION = re.compile(r"(add_out_sparse_cpu|cadd_sparse). not implemented for '(Half|BFloat16)'")
_MISSING_KERNEL = re.compile(r"Could not run '(?:aten::)?([^']+)' with arguments from the '(\w*)CPU' backend")
_TORCHREC_ON_CPU = (
    "TorchRec avoids most such operators on a CPU: "
    'run without virtual GPUs, with the device "cpu" and the back end "gloo".'
)


def _read_backends() -> dict[str, frozenset[str]]:
    """Each operator's dispatch keys. A YAML parser would take a second over this file."""
    if not TABLE.is_file():
        return {}
    entries = {}
    for entry in TABLE.read_text(encoding="utf-8").split("\n- func: ")[1:]:
        keys = ",".join(re.findall(r"^    ([A-Z][\w, ]*):", entry, re.MULTILINE))
        delegate = re.search(r"^  structured_delegate: (\S+)", entry, re.MULTILINE)
        entries[entry.partition("(")[0]] = (frozenset(re.findall(r"\w+", keys)), delegate and delegate[1])
    return {
        name: keys | (entries[delegate][0] & {"CPU", "CUDA"}) if delegate in entries else keys
        for name, (keys, delegate) in entries.items()
    }


BACKENDS = _read_backends()


def cpu_only_families(op: OpOverload) -> frozenset[str]:
    """The kinds of tensor ("" for dense, "Sparse", "SparseCsr") on which an operator runs only on the CPU."""
    name = op.name().removeprefix("aten::")
    keys = BACKENDS.get(name, frozenset())
    if any(key.startswith("Composite") for key in keys):
        return frozenset()
    families = ["Sparse", "SparseCsr", ""] if _PUBLIC_DENSE.search(name) else ["Sparse", "SparseCsr"]
    return frozenset(family for family in families if f"{family}CPU" in keys and f"{family}CUDA" not in keys)


def is_composite(op: OpOverload) -> bool:
    """Whether an operator has no kernel of its own, and only calls others."""
    keys = BACKENDS.get(op.name().removeprefix("aten::"))
    if keys is None or keys - {"CompositeImplicitAutograd"}:
        return False
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def refuse_cpu_only(op: OpOverload, families: frozenset[str], operands: list[Tensor]) -> None:
    layouts = {operand.layout for operand in operands} - {torch.strided}
    family = "" if not layouts else "Sparse" if layouts == {torch.sparse_coo} else "SparseCsr"
    if family in families:
        raise NotImplementedError(
            f"Could not run '{op.name()}' with arguments from the '{family}CUDA' backend. "
            f"This operator has a kernel for '{family}CPU', but none for CUDA."
        )


def is_half_sparse_addition(op: OpOverload, error: RuntimeError) -> bool:
    """Summing 16-bit sparse gradients needs an addition that CUDA has and the CPU lacks."""
    return op.name() in ("aten::add.Tensor", "aten::add_.Tensor") and bool(_HALF_SPARSE_ADDITION.search(str(error)))


def add_sparse(op: OpOverload, left: Tensor, right: Tensor, alpha: float = 1) -> Tensor:
    """Add as CUDA's kernel does: join the entries and leave them uncoalesced."""
    indices = torch.cat([left._indices(), right._indices()], 1)
    values = torch.cat([left._values(), right._values() * alpha])
    total = torch.sparse_coo_tensor(indices, values, left.shape, check_invariants=False)
    return left.copy_(total) if op._schema.is_mutable else total


def explain_failure(op: OpOverload, error: RuntimeError) -> Exception | None:
    """What to raise in place of a CPU kernel's error that says nothing about CUDA; None if the error stands."""
    message = str(error).partition("\n")[0]
    if missing := _MISSING_KERNEL.search(message):
        name, family = missing.groups()
        if name in BACKENDS and f"{family}CUDA" not in BACKENDS[name]:
            return NotImplementedError(f"Could not run 'aten::{name}' with arguments from the '{family}CUDA' backend.")
        advice = _TORCHREC_ON_CPU if name.startswith("fbgemm::") else "It needs a real GPU."
        return NotEmulated(f"virtual GPUs cannot run {name} because it has no CPU kernel. {advice}")
    if _CPU_LIMIT.search(message):
        return NotEmulated(f"virtual GPUs cannot run {op.name()}: the CPU's kernel refuses, CUDA's may not: {message}")
    return None
