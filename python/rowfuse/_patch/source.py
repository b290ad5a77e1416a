"""From a function to its syntax tree, and from a changed tree to a function in its wrappers."""

import __future__

import ast
import copy
import dis
import linecache
from collections.abc import Callable
from functools import lru_cache, update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any, Final

from .._core.sites import Unproven

# These show the frame that calls them, or belong to a function that is suspended.
_NEED_THE_FRAME: Final = {"locals", "globals", "vars", "dir", "eval", "exec", "_getframe"}
_SUSPENDS: Final = ast.Yield, ast.YieldFrom, ast.Await
# The compiler chooses among these by what the rest of the file imports.
_INCIDENTAL: Final = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}
_EMPTY: Final = CellType()


def layers_of(function: Any) -> list[FunctionType]:
    """Its decorators' wrappers from the outermost in, and last the function that was written."""
    layers = [function]
    while hasattr(layers[-1], "__wrapped__"):
        layers.append(layers[-1].__wrapped__)
    if not all(isinstance(each, FunctionType) for each in layers):
        raise Unproven("its forward is not a Python function")
    return layers


def rewrapped(layers: list[FunctionType], inner: Callable[..., Any]) -> Callable[..., Any]:
    """Copies of the wrappers, which still do their work, around `inner`."""
    for wrapper in reversed(layers[:-1]):
        own, cells = vars(wrapper)["__wrapped__"], wrapper.__closure__ or ()
        holds_it = [cell != _EMPTY and cell.cell_contents is own for cell in cells]
        if not any(holds_it):
            raise Unproven(f"the wrapper `{wrapper.__code__.co_name}` hides its forward")
        replacement = CellType(update_wrapper(inner, own))
        closure = [replacement if holds else it for it, holds in zip(cells, holds_it, strict=True)]
        inner = _like(wrapper, wrapper.__code__, closure)
    return inner


def tree_of(function: FunctionType) -> ast.FunctionDef:
    """A tree that compiles to the code that the function has, whatever has become of its file."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    for node in _definitions(text).get(code.co_firstlineno, ()):
        tree: ast.FunctionDef = _as_definition(copy.deepcopy(node))
        if _instructions(_compile(tree, function)) == _instructions(code):
            break
    else:
        raise Unproven("the source of its forward cannot be found")
    if names := _NEED_THE_FRAME.intersection(code.co_names):
        raise Unproven(f"its forward uses `{min(names)}`")
    if any(isinstance(node, _SUSPENDS) for node in ast.walk(tree)):
        raise Unproven("its forward is a generator")
    return tree


def function_of(tree: ast.FunctionDef, own: FunctionType) -> FunctionType:
    """It has the globals, the closure, the defaults and the line numbers of `own`."""
    code = _compile(tree, own)
    cells = dict(zip(own.__code__.co_freevars, own.__closure__ or (), strict=True))
    return _like(own, code, [cells[name] for name in code.co_freevars])


def _like(own: FunctionType, code: CodeType, closure: list[CellType]) -> FunctionType:
    function = FunctionType(code, own.__globals__, own.__name__, own.__defaults__, tuple(closure))
    function.__kwdefaults__ = own.__kwdefaults__
    return function


@lru_cache(maxsize=4)
def _definitions(text: str) -> dict[int, list[ast.FunctionDef | ast.Lambda]]:
    """The functions of a file, by their first line."""
    found: dict[int, list[ast.FunctionDef | ast.Lambda]] = {}
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:
        return found
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", ()), node][0]
            found.setdefault(first.lineno, []).append(node)
    return found


def _as_definition(node: ast.FunctionDef | ast.Lambda) -> Any:
    tree: Any = ast.copy_location(ast.parse("def forward(): ...").body[0], node)
    tree.name, tree.args = getattr(node, "name", tree.name), node.args
    tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
    is_lambda = isinstance(node, ast.Lambda)
    body: Any = node.body
    tree.body = [ast.copy_location(ast.Return(body), body)] if is_lambda else body
    return tree


def _compile(tree: ast.FunctionDef, own: FunctionType) -> CodeType:
    """Inside a function that has its free variables, and a class that mangles names as its own."""
    code, (*owners, _) = own.__code__, own.__qualname__.split(".")
    owner = owners[-1] if owners and owners[-1].isidentifier() else "_"
    module: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}):\n class {owner}: ...")
    module.body[0].body[0].body = [tree]
    # Otherwise the class's name would be one more variable of the outer function.
    if owner not in code.co_freevars:
        module.body[0].body.insert(0, ast.Global([owner]))
    ast.fix_missing_locations(module)
    flags = code.co_flags & __future__.annotations.compiler_flag
    found: CodeType = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    for name in ("outer", owner, tree.name):
        found = next(it for it in found.co_consts if type(it) is CodeType and it.co_name == name)
    return found


def _instructions(code: CodeType) -> list[object]:
    found: list[object] = [code.co_varnames]
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            found.append(_instructions(each.argval))
        elif each.opname not in _INCIDENTAL:
            # A nested function's qualified name is a constant in Python 3.10.
            is_placed = each.opcode in dis.hasjrel + dis.hasjabs or "<locals>" in str(each.argval)
            name = each.opname.replace("METHOD", "ATTR")
            found.append((name, None if is_placed else each.argval))
    return found
