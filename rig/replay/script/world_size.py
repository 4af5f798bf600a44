"""Finds the expressions in a script's source that hold its world size. It imports no torch and runs no code.

The search starts at the arguments that set a world size, such as `nprocs` of `mp.spawn`, and follows their values back
through assignments and calls. The one-process run is compiled with 1 for each, so derived constants change too.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rig.replay.script.spec import Position, WorldSize

# By function: the keyword and the position of the argument.
_ARGUMENTS = {
    "spawn": ("nprocs", 2),
    "start_processes": ("nprocs", 2),
    "notebook_launcher": ("num_processes", 2),
    "debug_launcher": ("num_processes", 2),
    "init_process_group": ("world_size", 3),
    "DistributedSampler": ("num_replicas", 1),
    "DataParallel": ("device_ids", 1),
    "Trainer": ("devices", None),
    "Fabric": ("devices", 2),
}
_CONVERSIONS = {"int", "str", "len", "min", "max", "range", "list", "tuple", "enumerate"}
_GRADIENT_CALLS = ("backward", "all_reduce", "all_gather", "reduce_scatter")
_SCALING_CALLS = {"div", "div_", "mul", "mul_"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Variable = tuple[ast.AST | None, str]  # its function or module, and its name. Attributes and keys have None


def find(target: Sequence[str], size: int) -> WorldSize:
    """`target` is what follows `python`, and `size` is the number of ranks or replicas that it had."""
    source = _Source(_parse_with_imports(target))
    starts = list(source.size_arguments())
    for each in starts:
        source.follow(each)
    positions: dict[str, list[Position]] = defaultdict(list)
    for each in source.found:
        positions[str(source.file_of(each))].append(position(each))
    is_literal = any(isinstance(each, ast.List) or _is_number(each, size) for each in starts)
    factor = next(source.constant_factors(size), None) if is_literal else None
    text = None if factor is None else f"`{ast.unparse(factor)[:80]}` ({source.file_of(factor).name}:{factor.lineno})"
    return WorldSize(size=size, positions=dict(positions), constant_factor=text)


def position(node: ast.expr) -> Position:
    return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0


class _Source:
    def __init__(self, modules: dict[Path, ast.Module]) -> None:
        self._files = {module: path for path, module in modules.items()}
        self._by_stem: dict[str, list[ast.Module]] = defaultdict(list)
        for path, module in modules.items():
            self._by_stem[path.stem].append(module)
        self._nodes = [node for module in modules.values() for node in ast.walk(module)]
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        aliases = (node for node in self._nodes if isinstance(node, ast.alias))
        self._aliases = {each.asname: each.name.rpartition(".")[2] for each in aliases}
        self._functions = {node.name for node in self._nodes if isinstance(node, _Function)}
        self._imports: dict[ast.Module, list[ast.ImportFrom]] = defaultdict(list)
        for node in self._nodes:
            if isinstance(node, ast.ImportFrom):
                self._imports[self._module_of(node)].append(node)
        self._bound = set(self._bindings())
        self._reads: dict[_Variable, list[ast.expr]] = defaultdict(list)
        self._values: dict[_Variable, list[ast.expr]] = defaultdict(list)
        self._calls_and_items: dict[str, list[ast.expr]] = defaultdict(list)
        self._followed: set[ast.AST | _Variable] = set()
        self.found: set[ast.expr] = set()
        for node in self._nodes:
            self._index(node)

    def file_of(self, node: ast.AST) -> Path:
        return self._files[self._module_of(node)]

    def size_arguments(self) -> Iterator[ast.expr]:
        for call in self._calls:
            if (name := _name(call.func)) in _ARGUMENTS:
                yield from _argument(call.args, call.keywords, *_ARGUMENTS[name])
            elif name == "Process":
                match next((each for each in self._ancestors(call) if isinstance(each, ast.For | ast.ListComp)), None):
                    case ast.For(iter=ranks) | ast.ListComp(generators=[ast.comprehension(iter=ranks), *_]):
                        yield ranks.args[-1] if isinstance(ranks, ast.Call) and ranks.args else ranks
        yield from self._values[None, "WORLD_SIZE"]  # the variable that `env://` reads

    def follow(self, node: ast.expr) -> None:
        if node in self._followed or isinstance(node, ast.Starred):
            return
        self._followed.add(node)
        if not isinstance(node, ast.JoinedStr):
            self.found.add(node)
        origins: Sequence[ast.expr] = []
        match node:
            case _ if variable := self._variable(node):
                self._follow_variable(variable)
            case ast.Call(func=ast.Name(id=name), args=args) if name in _CONVERSIONS:
                origins = args
            case ast.Call() | ast.Subscript():
                similar = self._calls_and_items[_head(node)]
                self.found.update(each for each in similar if ast.dump(each) == ast.dump(node))
            case ast.BinOp(left=left, right=right) | ast.IfExp(body=left, orelse=right):
                origins = left, right
            case ast.BoolOp(values=values):
                origins = values
            case ast.JoinedStr(values=[ast.FormattedValue(value=value)]):
                origins = [value]
        for each in origins:
            self.follow(each)

    def constant_factors(self, size: int) -> Iterator[ast.expr | ast.AugAssign]:
        """Where code that computes or reduces gradients scales by a constant that equals the world size."""
        scopes = {self._scope(call) for call in self._calls if _name(call.func).startswith(_GRADIENT_CALLS)}
        for node in self._nodes:
            match node:
                case ast.BinOp(op=ast.Mult() | ast.Div()):
                    operands = [node.left, node.right]
                case ast.AugAssign(op=ast.Mult() | ast.Div()):
                    operands = [node.value]
                case ast.Call() if _name(node.func) in _SCALING_CALLS:
                    operands = node.args
                case _:
                    continue
            scope = self._scope(node)
            if scope in scopes or getattr(scope, "name", "") == "training_step":
                variables = filter(None, map(self._variable, operands))
                values = [*operands, *(value for each in variables for value in self._values[each])]
                if any(each not in self.found and _is_number(each, size, 1 / size) for each in values):
                    yield node

    def _follow_variable(self, variable: _Variable) -> None:
        if variable not in self._followed:
            self._followed.add(variable)
            self.found.update(self._reads[variable])
            for value in [*self._values[variable], *self._passed_to(*variable)]:
                self.follow(value)

    def _passed_to(self, function: ast.AST | None, name: str) -> Iterator[ast.expr]:
        """The values that a parameter gets: its default, and those of calls and of process launches."""
        if not isinstance(function, _Function):
            return
        own, parent = function.args, self._parents[function]
        positional = [each.arg for each in (*own.posonlyargs, *own.args)]
        defaults = dict(zip(reversed(positional), reversed(own.defaults), strict=False))
        defaults |= {key.arg: value for key, value in zip(own.kwonlyargs, own.kw_defaults, strict=True) if value}
        yield from [defaults[name]] if name in defaults else []
        called = parent.name if isinstance(parent, ast.ClassDef) and function.name == "__init__" else function.name
        index = positional.index(name) - isinstance(parent, ast.ClassDef) if name in positional else None
        for call in self._calls:
            launched = [*call.args[:1], *(each.value for each in call.keywords if each.arg in ("fn", "target"))]
            if _name(call.func) == called:
                yield from _argument(call.args, call.keywords, name, index)
            elif index is not None and called in map(_name, launched):
                has_rank = _name(call.func) in ("spawn", "start_processes")  # they put it before `args`
                for args in _argument(call.args, call.keywords, "args", 1):
                    yield from _argument(getattr(args, "elts", []), [], name, index - has_rank)

    def _index(self, node: ast.AST) -> None:
        if isinstance(node, ast.Call | ast.Subscript):
            self._calls_and_items[_head(node)].append(node)
        match node:
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()) | ast.Subscript(ctx=ast.Load()):
                if variable := self._variable(node):
                    self._reads[variable].append(node)
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.NamedExpr(target=target, value=value):
                self._assign(target, value)
            case ast.Dict(keys=keys, values=values):
                for key, value in zip(keys, values, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(key.value, str):
                        self._values[None, key.value].append(value)
            case ast.Call() if _name(node.func) not in self._functions:  # it may set the fields of a dataclass
                for each in node.keywords:
                    self._values[None, each.arg or ""].append(each.value)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair)
        elif variable := self._variable(target):
            self._values[variable].append(value)

    def _variable(self, node: ast.AST) -> _Variable | None:
        match node:
            case ast.Name(id=name):
                scopes = (each for each in self._ancestors(node) if (each, name) in self._bound)
                return self._imported(next(scopes, self._scope(node)), name)
            case ast.Attribute(value=owner, attr=name):
                return self._module_named(self._aliases.get(_name(owner), _name(owner)), name), name
            case ast.Subscript(slice=ast.Constant(value=str(key))):
                return None, key
        return None

    def _imported(self, scope: ast.AST, name: str) -> _Variable:
        """After `from config import NAME`, the variable is that of `config`."""
        if (scope, name) not in self._bound:
            for node in self._imports[self._module_of(scope)]:
                for alias in (each for each in node.names if (each.asname or each.name) in (name, "*")):
                    original = name if alias.name == "*" else alias.name
                    if module := self._module_named((node.module or "").rpartition(".")[2], original):
                        return module, original
        return scope, name

    def _module_of(self, node: ast.AST) -> ast.Module:
        return node if isinstance(node, ast.Module) else self._module_of(self._parents[node])

    def _module_named(self, stem: str, variable: str) -> ast.Module | None:
        return next((each for each in self._by_stem.get(stem, []) if (each, variable) in self._bound), None)

    def _bindings(self) -> Iterator[_Variable]:
        shared = {
            (self._scope(node), name)
            for node in self._nodes
            if isinstance(node, ast.Global | ast.Nonlocal)
            for name in node.names
        }
        for node in self._nodes:
            match node:
                case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                    is_shared = (scope := self._scope(node), name) in shared
                    yield self._module_of(node) if is_shared else scope, name

    def _scope(self, node: ast.AST) -> ast.AST:
        return next(each for each in self._ancestors(node) if isinstance(each, _Function | ast.Module))

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])


def _parse_with_imports(target: Sequence[str]) -> dict[Path, ast.Module]:
    """The script, and the modules that it imports from its own folder or from the working directory."""
    is_module = target[0] == "-m"
    roots = [Path.cwd()] if is_module else [Path(target[0]).resolve().parent, Path.cwd()]
    waiting = list(_files(roots, f"{target[1]}.__main__")) if is_module else [Path(target[0]).resolve()]
    modules: dict[Path, ast.Module] = {}
    while waiting:
        if (path := waiting.pop()) in modules:
            continue
        with suppress(OSError, SyntaxError, ValueError):  # such as a module that the script never imports
            modules[path] = ast.parse(path.read_bytes())
            for node in ast.walk(modules[path]):
                if isinstance(node, ast.Import):
                    waiting += [file for alias in node.names for file in _files(roots, alias.name)]
                elif isinstance(node, ast.ImportFrom):
                    folders = path.parents[node.level - 1 : node.level] if node.level else roots
                    names = (f"{node.module or ''}.{alias.name}" for alias in node.names)
                    waiting += [file for name in names for file in _files(folders, name)]
    return modules


def _files(folders: Sequence[Path], module: str) -> Iterator[Path]:
    """Those of a module and of the packages above it."""
    for path in folders:
        for part in module.lstrip(".").split("."):
            path /= part
            yield from (each.resolve() for each in (Path(f"{path}.py"), path / "__init__.py") if each.is_file())


def _argument(
    args: Sequence[ast.expr], keywords: Sequence[ast.keyword], name: str, index: int | None
) -> Iterator[ast.expr]:
    yield from (each.value for each in keywords if each.arg == name)
    if index is not None and 0 <= index < len(args) and not any(isinstance(e, ast.Starred) for e in args[:index]):
        yield args[index]


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _head(node: ast.Call | ast.Subscript) -> str:
    return _name(node.func if isinstance(node, ast.Call) else node.value)


def _is_number(node: ast.AST, *values: float) -> bool:
    return isinstance(node, ast.Constant) and node.value in (*values, str(values[0]))
