"""Reads from a class's source how it changes an attribute. Values cannot tell a total from a count of calls."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Kind = Literal["set", "step", "add", "blend"]
"""`step` needs nothing but the module (`self.calls += 1`); `add` adds to the old value; `blend` uses it otherwise."""

_ADDING_METHODS = {"add_", "sub_", "index_add_", "scatter_add_", "addcmul_", "addmm_"}
_BLENDING_METHODS = {"mul_", "div_", "lerp_"}


@dataclass(frozen=True)
class Write:
    name: str
    kind: Kind
    file: str
    line: int
    function: str


def writes(kind: type, name: str) -> list[Write]:
    """Outside the constructor."""
    return [write for base in kind.__mro__ for write in _writes_in(base) if write.name == name]


def kind_of(kind: type, name: str) -> Kind:
    found = {write.kind for write in writes(kind, name)}
    order: tuple[Kind, ...] = ("blend", "add", "step")
    return next((one for one in order if one in found), "set")


@functools.cache
def is_guarded(file: str, line: int, name: str) -> bool:
    """Whether a line runs only if a test of the attribute says so, as where a cache is filled."""
    branches = (node for tree in _functions(file).values() for node in ast.walk(tree) if isinstance(node, ast.If))
    tests = (node.test for node in branches if node.lineno <= line <= (node.end_lineno or 0))
    parts = (part for test in tests for part in ast.walk(test))
    return any(_attribute(part) == name or (isinstance(part, ast.Constant) and part.value == name) for part in parts)


@functools.cache
def _writes_in(kind: type) -> list[Write]:
    if kind.__module__.startswith(("torch.", "builtins")):
        return []
    found = []
    for name, member in vars(kind).items():
        if (
            name != "__init__"
            and inspect.isfunction(member)
            and (code := getattr(inspect.unwrap(member), "__code__", None))
        ):
            for node in ast.walk(_functions(code.co_filename).get(code.co_firstlineno, ast.Pass())):
                for attribute, how in _classify(node):
                    found.append(Write(attribute, how, code.co_filename, node.lineno, name))  # type: ignore[attr-defined]
    return found


@functools.cache
def _functions(file: str) -> dict[int, ast.AST]:
    """By their first line."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return {}
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return {min(part.lineno for part in (node, *node.decorator_list)): node for node in functions}  # type: ignore[attr-defined]


def _classify(node: ast.AST) -> Iterator[tuple[str, Kind]]:
    if isinstance(node, ast.AugAssign) and (name := _attribute(node.target)):
        yield name, _update(isinstance(node.op, (ast.Add, ast.Sub)), node.target, node.value)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        methods, subject = _chain(node)
        if methods <= _ADDING_METHODS | _BLENDING_METHODS and (name := _attribute(subject)):
            yield name, _update(methods <= _ADDING_METHODS, node)
    elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for name in filter(None, map(_attribute, getattr(target, "elts", [target]))):
                yield name, _assignment(name, node.value)


def _chain(node: ast.expr) -> tuple[set[str], ast.expr]:
    """`{"mul_", "add_"}` and `self.total`, for `self.total.mul_(a).add_(b)`."""
    methods = set()
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        methods.add(node.func.attr)
        node = node.func.value
    return methods, node


def _assignment(name: str, value: ast.expr) -> Kind:
    if not any(_attribute(part) == name for part in ast.walk(value)):
        return "set"
    adds = isinstance(value, ast.BinOp) and isinstance(value.op, (ast.Add, ast.Sub)) and _attribute(value.left) == name
    return _update(adds, value)


def _update(adds: bool, *operands: ast.AST) -> Kind:
    names = {part.id for operand in operands for part in ast.walk(operand) if isinstance(part, ast.Name)}
    return "step" if names <= {"self", "min", "max"} else "add" if adds else "blend"


def _attribute(node: ast.AST) -> str | None:
    """`total` for `self.total`, `self.total[i]` and `self.total.data`."""
    while isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr == "data"):
        node = node.value
    is_own = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    return node.attr if is_own else None  # type: ignore[attr-defined]
