"""Compiles a script with 1 in place of its world size. It imports no torch, and changes no file."""

import ast
import builtins
import runpy
from collections.abc import Collection
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from rig.patching import Function, Patches
from rig.replay.script.spec import Position, WorldSize
from rig.replay.script.world_size import position

_FUNCTION = "__rig_for_one_process__"


def install(patches: Patches, world_size: WorldSize | None) -> None:
    if world_size is None or not world_size.positions:
        return

    def compiled(filename: str) -> CodeType | None:
        if not (positions := world_size.positions.get(str(Path(filename).resolve()))):
            return None
        tree = _Rewriter(set(positions)).visit(ast.parse(Path(filename).read_bytes(), filename))
        code: CodeType = compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)
        return code

    def of_module(original: Function, loader: SourceFileLoader, name: str) -> Any:
        return compiled(loader.path) or original(loader, name)  # the original reads and writes cached bytecode

    def of_script(original: Function, *args: Any) -> Any:
        result, code = original(*args), compiled(args[-1])
        return result if code is None else (code, result[1]) if isinstance(result, tuple) else code  # tuple before 3.12

    patches.set(builtins, _FUNCTION, partial(for_one_process, world_size.size), create=True)
    patches.wrap(SourceFileLoader, "get_code", of_module)
    patches.wrap(runpy, "_get_code_from_file", of_script)


def for_one_process(size: int, value: Any) -> Any:
    """Only the world size or a list of that many devices changes. Another value, such as -1 for "all", stays."""
    if type(value) in (int, str) and str(value) == str(size):
        return type(value)(1)
    if type(value) in (list, tuple) and len(value) == size:
        return value[:1]
    return value


class _Rewriter(ast.NodeTransformer):
    def __init__(self, positions: Collection[Position]) -> None:
        self._positions = positions

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Assert) and any(map(self._is_world_size, ast.walk(node.test))):
            return ast.copy_location(ast.Pass(), node)  # such as `assert world_size >= 2`
        if isinstance(node, ast.pattern):  # it cannot hold a call
            return node
        self.generic_visit(node)
        if isinstance(node, ast.expr) and self._is_world_size(node):
            return ast.copy_location(ast.Call(ast.Name(_FUNCTION, ast.Load()), [node], []), node)
        return node

    def _is_world_size(self, node: ast.AST) -> bool:
        return isinstance(node, ast.expr) and position(node) in self._positions
